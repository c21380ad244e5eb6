"""A softmax loss over `targets x interests x negatives` scores that never holds them all."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

SCORES_PER_CHUNK = 2**19
LOG2_E = math.log2(math.e)

# (log partitions [n, K], positive scores [n, K, horizon], which targets these are) -> their summed loss
ChunkLoss = Callable[[Tensor, Tensor, slice], Tensor]
# Which targets -> what to add to the negatives' scores, [n, negatives]
Offsets = Callable[[slice], Tensor]


def plain_softmax_loss(queries: Tensor, negatives: Tensor, positives: Tensor, offsets: Offsets, loss: ChunkLoss) -> Tensor:
    """The readable form. `queries` is `[targets, K, dim]` and `negatives` `[negatives, dim]`."""
    everything = slice(None)
    scores = (queries @ negatives.T).float() + offsets(everything)[:, None]
    return loss(scores.logsumexp(dim=-1), positives, everything)


def chunked_softmax_loss(queries: Tensor, negatives: Tensor, positives: Tensor, offsets: Offsets, loss: ChunkLoss) -> Tensor:
    """The same value and gradients, taking each chunk's gradient while its scores are still in the cache."""
    return _Chunked.apply(queries, negatives, positives, offsets, loss)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, negatives: Tensor, positives: Tensor, offsets: Offsets, loss: ChunkLoss) -> Tensor:
        budget = SCORES_PER_CHUNK * (512 if queries.is_cuda else torch.get_num_threads())
        step = max(64, budget // (queries.shape[1] * len(negatives)))
        total = queries.new_zeros(())
        query_grad, negative_grad = queries.new_empty(queries.shape), torch.zeros_like(negatives)
        positive_grad = torch.empty_like(positives)
        # Scores are kept in base 2, because exp2 is twice as fast as exp.
        columns = negatives.T.contiguous() * LOG2_E
        buffer = queries.new_empty(min(step, len(queries)), queries.shape[1], len(negatives))
        for start in range(0, len(queries), step):
            rows = slice(start, start + step)
            chunk = queries[rows]
            scores = torch.matmul(chunk, columns, out=buffer[: len(chunk)]).add_(offsets(rows)[:, None], alpha=LOG2_E)
            peak = scores.amax(dim=-1, keepdim=True)
            # The floor keeps exp away from denormal results, which are very slow on a CPU.
            exponentials = scores.sub_(peak).clamp_min_(-64).exp2_()
            sums = exponentials.sum(dim=-1, keepdim=True)
            with torch.enable_grad():
                inputs = (sums.log() + peak / LOG2_E)[..., 0].requires_grad_(), positives[rows].detach().requires_grad_()
                value = loss(*inputs, rows)
                partition_grad, positive_grad[rows] = torch.autograd.grad(value, inputs)
            total += value.detach()
            scale = partition_grad[..., None] / sums
            scale = scale * (scale.abs() > 1e-12)
            query_grad[rows] = (exponentials @ negatives) * scale
            negative_grad += exponentials.flatten(0, 1).T @ (chunk * scale).flatten(0, 1)
        ctx.save_for_backward(query_grad, negative_grad, positive_grad)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *(saved * grads[0] for saved in ctx.saved_tensors), None, None
