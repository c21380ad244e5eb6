"""Label-aware attention."""

import torch
from torch import Tensor


def attention_weights(scores: Tensor, active: Tensor, power: float) -> Tensor:
    """MIND's `softmax(pow(interest . label, p))` over the last axis; at an infinite power, all on the best interest."""
    if power == torch.inf:
        best = scores.masked_fill(~active, -torch.inf).argmax(dim=-1, keepdim=True)
        return torch.zeros_like(scores).scatter(-1, best, 1.0)
    # The sign is kept, or a very negative score would win at even powers.
    powered = scores.sign() * scores.abs().clamp(1e-6, 1e30 ** (1 / max(power, 1))).pow(power)
    return powered.masked_fill(~active, -torch.inf).softmax(dim=-1)


def attended_score(scores: Tensor, power: float) -> Tensor:
    """The calibrated form, `log(sum(exp(p * score))) / p` over axis 1: a soft maximum over the interests.

    Every candidate, negative or not, attends as its own label, so scores of different interests are compared in
    training just as serving compares them.
    """
    return scores[:, 0] if scores.shape[1] == 1 else (scores * power).logsumexp(dim=1) / power
