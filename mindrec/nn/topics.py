"""The default user tower, which routes clicks into topics that are seeded by their content."""

import numpy as np
import torch
from torch import Tensor, nn

from capsnet_core import route_by_gram
from mindrec.config import Architecture
from mindrec.nn.band import Band
from mindrec.nn.extractors import Interests, clicks_needed
from mindrec.nn.layers import argmax, inverse_length, with_length
from mindrec.nn.tower import Clicks, UserTower, relu_layers

SHARPNESS = 6.0  # multiplies a cosine to make a routing logit
SAME_TOPIC = 0.6  # two topics with at least this cosine are merged
HIDDEN_KINDS = 0.1  # the share of training rows without kinds of event, which a request may lack


class TopicTower(UserTower):
    """Makes each interest from one topic of the user's clicks, and a context that all share.

    Let `x` be the clicks' unit vectors. Two learned priors weight them by age and kind of event:
    `slow` for lasting taste, and `fast` for the last few clicks. Then::

        share[k]    = routing of x by agreement, from logits `cosine to seed k`      (no gradients)
        topic[k]    = unit(sum of share[k] * slow * vote(x))
        context     = unit(relu_layers(sum of fast * x + the newest click + profile))
        interest[k] = unit(a * context + b * topic[k]) * (1 + c * mass[k] + d * recent[k])

    and the interests are divided by the temperature. `a` to `d` are learned, in `mix`. `mass` and
    `recent` are the topic's share of the slow and the fast prior, less `1 / K`. Outside training,
    topics that point the same way are merged, so a user may have fewer than K active interests.
    """

    answers_from_profile = True
    clicks_needed: Tensor

    def __init__(self, architecture: Architecture, kinds: int) -> None:
        super().__init__(architecture)
        dim = architecture.dim
        self.register_buffer("clicks_needed", clicks_needed(architecture), persistent=False)
        self.register_buffer("centre", torch.zeros(dim))
        decay = -torch.arange(self.reach).log1p()[:, None] * torch.tensor([0.5, 1.0])
        self.prior = nn.Parameter(decay) if architecture.recency_prior else None
        self.topic_vote = nn.Parameter(torch.eye(dim))
        self.context_vote = nn.Linear(dim, dim, bias=False)
        self.newest_gate = nn.Parameter(torch.ones(dim)) if architecture.residual else None
        self.head = relu_layers(dim)
        self.mix = nn.Parameter(torch.tensor([1.0, 1.0, 0.0, 0.0]))
        # Each kind of event has a vector and a logit in each prior. Row 0 is for an unknown kind.
        self.kinds = nn.Parameter(torch.zeros(1 + kinds, dim + 2)) if kinds else None

    def route(self, clicks: Clicks, counts: Tensor, profiles: Tensor, band: Band) -> Interests:
        """Compute the formulas in the class's docstring, for each position of the band."""
        states, kind_logits = self._with_kinds(self.lengthened(clicks.vectors), clicks.kinds)
        states = self.dropout(states)
        slow, fast = self._priors(band, kind_logits)
        active = band.counts[:, :, None] >= self.clicks_needed
        with torch.no_grad(), torch.autocast(states.device.type, enabled=False):
            routed = clicks.vectors[:, -band.length :].float()
            units = band.gather(routed * inverse_length(routed))
            shares, active, membership = self._shares(units, slow, band, active)
        coupling = shares * slow[:, :, None]
        votes = band.gather(states[:, -band.length :] @ self.topic_vote)
        topics = (coupling.flatten(1, 2) @ votes).unflatten(1, coupling.shape[1:3]).float()
        context = self._context(self.encoded(states, counts, band), fast, profiles, band)

        context_weight, topic_weight, by_mass, by_recency = self.mix.unbind()
        vectors = with_length(topics, topic_weight)
        vectors += with_length(context, context_weight)[:, :, None]
        priors = by_mass * slow + by_recency * fast
        strengths = (shares * priors[:, :, None]).sum(dim=-1, keepdim=True)
        scale = 1 + strengths - strengths.mean(dim=2, keepdim=True)
        scale = scale / self.architecture.temperature
        if self.architecture.similarity == "cosine":
            return Interests(with_length(vectors, scale), active, membership)
        return Interests(vectors * scale, active, membership)

    def centre_on(self, table: Tensor, counts: np.ndarray) -> None:
        """Set `centre` to the mean of the items' unit vectors, weighted by their click counts."""
        weights = table.new_tensor(counts / max(1, counts.sum())) * inverse_length(table)[:, 0]
        self.centre.copy_(weights @ table)

    def _with_kinds(self, states: Tensor, kinds: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the states with each kind's vector added, and the kinds' logits in the priors."""
        if self.kinds is None:
            return states, None
        if kinds is None:
            kinds = torch.zeros_like(states[..., 0], dtype=torch.long)
        known = kinds < len(self.kinds)
        if self.training:
            # Kinds are hidden for a whole row at once, as they are in a request without them.
            known = known & (torch.rand(len(kinds), 1, device=kinds.device) >= HIDDEN_KINDS)
        learned = nn.functional.embedding(kinds * known, self.kinds)
        return states + learned[..., :-2], learned[..., -2:]

    def _priors(self, band: Band, kind_logits: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the slow and fast weights, `[blocks, size, span]`. Each sums to 1 in a history."""
        weights = band.visible[:, :, None].expand(-1, -1, 2, -1)
        if self.prior is not None:
            weights = weights * band.by_age(self.prior.exp())
        if kind_logits is not None:
            weights = weights * band.gather(kind_logits[:, -band.length :].exp()).mT[:, None]
        slow, fast = (weights / weights.sum(dim=-1, keepdim=True).clamp_min(1e-12)).unbind(dim=2)
        return slow, fast

    def _shares(
        self, units: Tensor, slow: Tensor, band: Band, active: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Route the clicks' unit vectors into topics.

        Returns:
            Each click's share in each topic `[blocks, size, K, span]`; which topics are active;
            and the weights by which a topic's clicks are shown to people, shaped like the shares.
        """
        gram = units @ units.mT
        logits = SHARPNESS * seed_cosines(gram, slow, band.visible, self.architecture.interests)
        if self.architecture.adaptive_interests:
            logits = logits + torch.where(active, 0.0, -torch.inf)[..., None]
        weights = slow[:, :, None]
        # Each click's vote is its unit vector times the sharpness.
        vote_gram = SHARPNESS**2 * gram[:, None]
        shares = route_by_gram(vote_gram, self.architecture.iterations, logits, weights)
        shares *= band.visible[:, :, None]
        if self.training:
            return shares, active, shares
        # The direction that all items share is removed, or any two topics would look alike.
        units = (units - self.centre)[:, None]
        sums = (shares * weights) @ units
        merging = same_topics(sums)
        shares = merging @ shares
        sums = merging @ sums
        cosines = (sums * inverse_length(sums)) @ (units * inverse_length(units)).mT
        # Softmax gives every click some share in every topic. It counts as a member where it has
        # half of its largest share, or is the topic's best click, so that no topic is empty.
        half_of_largest = shares.amax(dim=-2, keepdim=True) / 2
        is_member = shares >= torch.minimum(half_of_largest, shares.amax(dim=-1, keepdim=True))
        is_kept = merging.sum(dim=-1) > 0
        return shares, active & is_kept, shares * is_member * cosines.clamp_min(1e-3)

    def _context(self, states: Tensor, fast: Tensor, profiles: Tensor, band: Band) -> Tensor:
        """Return the vector whose direction all of a position's interests share."""
        recent = self.context_vote(fast @ band.gather(states))
        if self.newest_gate is not None:
            recent = recent + self.newest_gate * band.newest(states) * (band.counts > 0)[..., None]
        context = self.head(recent + profiles.view(-1, *recent.shape[1:]))
        return (context if self.newest_gate is None else context + recent).float()


def seed_cosines(gram: Tensor, weights: Tensor, visible: Tensor, count: int) -> Tensor:
    """Choose `count` seed clicks for each position, and return every click's cosine to each.

    A good seed has many clicks like it, and is unlike the seeds so far. So each is the click with
    the largest `density * (1 - its best cosine to a seed)^2`, where the density of click i is
    `sqrt(w_i) * sum_j w_j * relu(x_i . x_j)^2`. One Gram matrix serves all positions of a block.

    Args:
        gram: `[blocks, span, span]`: the products of the unit vectors x.
        weights: `[blocks, size, span]`: the weights w.
        visible: The band's mask.
        count: The number of seeds, K.

    Returns:
        `[blocks, size, K, span]`.
    """
    rows = gram.flatten(0, 1)
    first_rows = gram.shape[1] * torch.arange(gram.shape[0], device=gram.device)[:, None]
    density = weights.sqrt() * (weights @ gram.relu().square())
    covered = torch.zeros_like(density)
    cosines = []
    for _ in range(count):
        # Once every click is covered, all score 0. `visible` then keeps the choice in the history.
        scores = torch.addcmul(visible, density, (1 - covered).square())
        cosines.append(torch.embedding(rows, first_rows + argmax(scores)))
        covered = torch.maximum(covered, cosines[-1])
    return torch.stack(cosines, dim=2)


def same_topics(topics: Tensor) -> Tensor:
    """Return a `[..., K, K]` matrix that adds each topic to the first one that is like it."""
    units = topics * inverse_length(topics)
    numbers = torch.arange(topics.shape[-2], device=topics.device)
    # An empty topic is like no other, not even itself, so argmax adds it to topic 0.
    owners = (units @ units.mT >= SAME_TOPIC).float().argmax(dim=-1)
    # That first topic may itself join an earlier one, so each chain is followed to its end.
    for _ in range((topics.shape[-2] - 1).bit_length()):
        owners = owners.gather(-1, owners)
    return (owners[..., None, :] == numbers[:, None]).float()
