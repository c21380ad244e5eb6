"""The training objective for one batch."""

import math

import torch
from torch import Tensor, nn

from mindrec.config import Schedule
from mindrec.nn.extractors import Interests
from mindrec.nn.layers import attended_score, attention_weights
from mindrec.nn.network import Network
from mindrec.nn.tower import Clicks
from mindrec.training.batches import Minibatch
from mindrec.training.softmax import SoftmaxInputs, label_scores, softmax_loss

# The share of positions whose profile is hidden, so that the model serves users without one.
PROFILE_DROPOUT = 0.25
# The share of positions whose clicks are hidden, so that it serves users with only a profile.
PROFILE_ONLY = 0.03


class Objective(nn.Module):
    """Computes the softmax loss of the next clicks, from the interests at every position."""

    def __init__(self, network: Network, schedule: Schedule) -> None:
        super().__init__()
        self.network = network
        self.schedule = schedule
        self.softmax_loss = softmax_loss

    def forward(self, batch: Minibatch, negatives: Tensor, corrections: Tensor) -> Tensor:
        """Return the mean loss over the positions. `corrections` are the negatives' logQ terms."""
        schedule = self.schedule
        targets = batch.targets.flatten(0, 1)
        # Embedding all items in one call gives the item table one gradient instead of three.
        parts = [batch.clicks.flatten(), targets.flatten(), negatives]
        vectors = self._item_vectors(torch.cat(parts))
        clicks, labels, negative_vectors = vectors.split([len(part) for part in parts])
        labels = labels.unflatten(0, targets.shape)

        routed = self._interests(batch, clicks)
        interests = routed.vectors
        if schedule.attention == "paper":
            # MIND's label-aware attention: the next click mixes the interests into one vector.
            agreement = (interests * labels[:, :1]).sum(dim=-1)
            weights = attention_weights(agreement, routed.active, schedule.attention_power)
            interests = (weights[..., None] * interests).sum(dim=1, keepdim=True)
        elif self.network.architecture.adaptive_interests:
            interests = routed.searchable()

        has_several = interests.shape[1] > 1
        inputs = SoftmaxInputs(
            batch.shares.flatten(0, 1),
            corrections,
            self._masked_columns(batch, negatives),
            schedule.attention_power if has_several else 1.0,
        )
        # Scores stay in float32: bfloat16 can't tell close items apart.
        with torch.autocast(interests.device.type, enabled=False):
            scores = label_scores(interests, labels.float())
            positives = attended_score(scores, inputs.power)
            total = self.softmax_loss(interests, negative_vectors.float(), positives, inputs)
            loss = total / len(targets)
            if schedule.balance and has_several:
                loss = loss + schedule.balance * imbalance(scores[..., 0], inputs.power)
            return loss

    def _interests(self, batch: Minibatch, clicks: Tensor) -> Interests:
        """Return the interests at every position, with some profiles and some histories hidden."""
        network = self.network
        profiles = network.profiles(batch.users.flatten())
        profiles = profiles * (torch.rand_like(profiles[:, :1]) >= PROFILE_DROPOUT)
        profile_only = None
        if network.users.answers_from_profile and not network.profiles.is_empty:
            profile_only = torch.rand(batch.counts.shape, device=profiles.device) < PROFILE_ONLY
        rows = Clicks(clicks.unflatten(0, batch.clicks.shape), batch.kinds)
        return network.users.prefixes(rows, batch.counts, profiles, profile_only)

    def _item_vectors(self, items: Tensor) -> Tensor:
        # Most items occur several times in a batch, so a CPU embeds each once. On a GPU, `unique`
        # would make the host wait.
        if items.is_cuda:
            return self.network.items(items)
        distinct, places = items.unique(return_inverse=True)
        return self.network.items(distinct).index_select(0, places)

    def _masked_columns(self, batch: Minibatch, negatives: Tensor) -> Tensor:
        """Return, for each position, the indices of the negatives that must not count for it.

        Those are its own targets and, with `mask_seen`, its earlier clicks. An entry that masks
        nothing is `len(negatives)`.
        """

        def columns(items: Tensor) -> Tensor:
            found = torch.searchsorted(negatives, items)
            is_negative = negatives[found.clamp_max(len(negatives) - 1)] == items
            return torch.where(is_negative, found, len(negatives))

        masked = columns(batch.targets)
        if self.schedule.mask_seen:
            window = min(batch.clicks.shape[1], self.network.users.window)
            earlier = nn.functional.pad(columns(batch.clicks), (window - 1, 0)).unfold(1, window, 1)
            visible = torch.arange(window, 0, -1, device=masked.device) <= batch.counts[..., None]
            masked = torch.cat([masked, torch.where(visible, earlier, len(negatives))], dim=2)
        return masked.flatten(0, 1)


def imbalance(scores: Tensor, power: float) -> Tensor:
    """Return the penalty on unused interests, from the next clicks' scores `[targets, K]`.

    An interest's usage is its share of the attention over the batch. The penalty is how far its
    logarithm falls below that of half an even share; asking for a fully even share would cut one
    topic into pieces. Without the penalty, the interest that leads early gets ever more of the
    gradient, until the others retrieve nothing. Well-predicted clicks count more, because they
    are the ones that reach a list.
    """
    importance = (scores.detach().logsumexp(dim=1) / 2).log_softmax(dim=0)
    log_usage = ((scores * power).log_softmax(dim=1) + importance[:, None]).logsumexp(dim=0)
    return (math.log(0.5 / scores.shape[1]) - log_usage).relu().mean()
