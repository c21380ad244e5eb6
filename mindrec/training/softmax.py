"""The sampled softmax loss, in a plain form and in a fast one that estimates it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mindrec.nn.layers import attended_score

# The label is one draw from the user's taste, so this many from the model's add little noise.
DRAWS = 16
MAX_PLAIN_NEGATIVES = 128  # with no more than these, drawing saves nothing
SCORES_PER_CHUNK = 2**19
# Far below any score, yet finite, so that it can be multiplied by a share of 0.
MASKED = -1e4
LOG2_E = math.log2(math.e)


class SoftmaxInputs(NamedTuple):
    """The inputs of the loss that need no gradient."""

    shares: Tensor  # [targets, slots]: the weight of each positive
    corrections: Tensor  # [negatives]: added to the negatives' scores
    masked: Tensor  # [targets, any]: indices of negatives to ignore; `len(negatives)` is none
    power: float  # how sharply an item picks its best interest

    def cross_entropy(self, negative_logits: Tensor, positives: Tensor) -> Tensor:
        """Return the loss, summed over the targets."""
        positives = positives.masked_fill(self.shares == 0, MASKED)
        log_chances = torch.cat([negative_logits, positives], dim=1).log_softmax(dim=1)
        return -(self.shares * log_chances[:, -positives.shape[1] :]).sum()


def softmax_loss(
    interests: Tensor, negatives: Tensor, positives: Tensor, inputs: SoftmaxInputs
) -> Tensor:
    """Return the loss, summed over the targets, by the faster of its two forms.

    `interests` is `[targets, K, dim]`, `negatives` is `[negatives, dim]`, and `positives` holds the
    targets' scores, `[targets, slots]`.
    """
    form = plain_softmax_loss if len(negatives) <= MAX_PLAIN_NEGATIVES else resampled_softmax_loss
    return form(interests, negatives, positives, inputs)


def plain_softmax_loss(
    interests: Tensor, negatives: Tensor, positives: Tensor, inputs: SoftmaxInputs
) -> Tensor:
    """Return the loss over all negatives. This is the reference for the fast form."""
    scores = attended_score(interests @ negatives.T, inputs.power)
    # An extra column takes the entries of `masked` that mask nothing.
    logits = functional.pad(scores + inputs.corrections, (0, 1), value=MASKED)
    return inputs.cross_entropy(logits.scatter_(1, inputs.masked, MASKED), positives)


def resampled_softmax_loss(
    interests: Tensor, negatives: Tensor, positives: Tensor, inputs: SoftmaxInputs
) -> Tensor:
    """Estimate the plain loss and its gradients, by importance sampling.

    Most negatives have almost no probability, and so almost no gradient. All are scored once,
    without gradients. Each target then draws a few by the softmax of their best interest's score,
    and only those take part in the backward pass.
    """
    drawn, known_scores, log_totals = _draw(interests, negatives, inputs)
    scores = _RowScores.apply(interests, negatives, drawn, known_scores)
    # The logQ correction of this second sample, in which that of the first cancels out.
    corrections = log_totals - known_scores.amax(dim=1) - math.log(DRAWS)
    return inputs.cross_entropy(attended_score(scores, inputs.power) + corrections, positives)


def label_scores(interests: Tensor, labels: Tensor) -> Tensor:
    """Return `interests @ labels.mT`, with a backward pass that is faster for such small matrices.

    `interests` is `[targets, K, dim]`, and `labels` is `[targets, slots, dim]`.
    """
    if labels.shape[1] == 1:
        return (interests * labels).sum(dim=-1, keepdim=True)
    table = labels.flatten(0, 1)
    rows = torch.arange(len(table), device=table.device).view(labels.shape[:2])
    return _RowScores.apply(interests, table, rows, interests.detach() @ labels.detach().mT)


@torch.no_grad()
def _draw(
    interests: Tensor, negatives: Tensor, inputs: SoftmaxInputs
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw negatives for each target, by systematic sampling.

    Returns:
        Their indices `[targets, DRAWS]`, their scores `[targets, K, DRAWS]`, and the logarithm of
        the denominator of each target's softmax `[targets, 1]`.
    """
    targets, count, _ = interests.shape
    device = interests.device
    points = (torch.rand(targets, 1, device=device) + torch.arange(DRAWS, device=device)) / DRAWS
    # An extra column takes the entries of `masked` that mask nothing. With a few more, the rows
    # stay aligned for vector instructions.
    extra = (0, 8 - len(negatives) % 8)
    columns = functional.pad(negatives.T, extra).contiguous()
    corrections = functional.pad(inputs.corrections, extra, value=MASKED)
    # On a CPU, a chunk's scores should stay in the cache.
    budget = SCORES_PER_CHUNK * (512 if interests.is_cuda else torch.get_num_threads())
    step = min(targets, max(64, budget // (count * len(negatives))))
    # The chunks share their memory, as new memory costs about as much as the product.
    buffer = interests.new_empty(step, count, len(corrections))
    parts = []
    for start in range(0, targets, step):
        rows = slice(start, start + step)
        scores = torch.matmul(interests[rows], columns, out=buffer[: targets - start])
        logits = scores.amax(dim=1).add_(corrections).scatter_(1, inputs.masked[rows], MASKED)
        largest = logits.amax(dim=1, keepdim=True)
        # `exp2` is twice as fast as `exp`.
        odds = torch.add(-LOG2_E * largest, logits, alpha=LOG2_E, out=logits).exp2_()
        cumulative = odds.cumsum_(dim=1)
        totals = cumulative[:, -1:]
        drawn = torch.searchsorted(cumulative, points[rows] * totals)
        drawn = drawn.clamp_max_(len(negatives) - 1)
        drawn_scores = scores.gather(2, drawn[:, None].expand(-1, count, -1))
        parts.append((drawn, drawn_scores, largest + totals.log()))
    all_drawn, all_scores, all_totals = map(torch.cat, zip(*parts, strict=True))
    return all_drawn, all_scores, all_totals


def _grouped(codes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the stable order of codes below `count`, and where each code starts in it."""
    if codes.is_cuda:
        ordered, order = codes.sort(stable=True)
        return order, torch.searchsorted(ordered, torch.arange(count, device=codes.device))
    # NumPy has a radix sort for small integers, which is several times faster than torch's sort.
    small = codes.numpy().astype(np.min_scalar_type(count))
    sizes = codes.bincount(minlength=count)
    return torch.from_numpy(small.argsort(kind="stable")), sizes.cumsum(0) - sizes


class _RowScores(torch.autograd.Function):
    """Gives gradients to `scores`, which the caller computed as `interests @ table[rows].mT`.

    Both gradients are weighted sums of a few vectors, which `embedding_bag` adds up without
    copying them.
    """

    @staticmethod
    def forward(ctx: Any, interests: Tensor, table: Tensor, rows: Tensor, scores: Tensor) -> Tensor:
        # For the table's gradient, the same pairs are grouped by their row of the table.
        ctx.save_for_backward(interests, table, rows, *_grouped(rows.flatten(), len(table)))
        return scores.view_as(scores)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        interests, table, rows, order, starts = (saved.detach() for saved in ctx.saved_tensors)
        (grad,) = grads
        count = interests.shape[1]
        interest_grad = functional.embedding_bag(
            rows.repeat_interleave(count, dim=0),
            table,
            mode="sum",
            per_sample_weights=grad.flatten(0, 1),
        )
        owners = order // rows.shape[1]
        table_grad = functional.embedding_bag(
            (owners[:, None] * count + torch.arange(count, device=rows.device)).flatten(),
            interests.flatten(0, 1),
            starts * count,
            mode="sum",
            per_sample_weights=grad.mT.flatten(0, 1).index_select(0, order).flatten(),
        )
        return interest_grad.view(interests.shape), table_grad, None, None
