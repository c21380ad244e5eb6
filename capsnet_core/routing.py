"""The squash non-linearity and routing by agreement."""

# torch 2.6 can't compile a nested function whose annotations are evaluated.
from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Routed(NamedTuple):
    """The result of routing.

    Attributes:
        capsules: `[..., outputs, dim]`.
        coupling: `[..., outputs, inputs]`: the weight of each vote in the last iteration.
    """

    capsules: Tensor
    coupling: Tensor


def squash(vectors: Tensor, dim: int = -1) -> Tensor:
    """Shrink each vector `s` to a length below 1, as `s * |s| / (1 + |s|^2)`.

    Args:
        vectors: A floating-point tensor of any shape.
        dim: The axis along which the vectors lie.

    Returns:
        A tensor of the same shape and type.
    """
    # Squares overflow in half precision. `vector_norm` has a gradient at zero, and `sqrt` has none.
    wide = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    length = torch.linalg.vector_norm(wide, dim=dim, keepdim=True)
    # The slack keeps a long vector's length below 1 after its components are rounded.
    slack = 1 + max(torch.finfo(vectors.dtype).eps, 4 * torch.finfo(wide.dtype).eps)
    denominator = torch.addcmul(torch.ones_like(length), length, length, value=slack)
    return (wide * (length / denominator)).to(vectors.dtype)


def dynamic_routing(
    votes: Tensor,
    iterations: int = 3,
    logits: Tensor | None = None,
    weights: Tensor | None = None,
    normalize: bool = False,
    detach: bool = False,
    agreement_scale: float = 1.0,
) -> Routed:
    """Route inputs to the outputs that agree with their votes.

    Each iteration computes::

        coupling = softmax(logits over outputs) * weights
        capsules = squash(sum over inputs of coupling * votes)
        logits  += agreement_scale * votes . capsules

    Args:
        votes: `[..., outputs, inputs, dim]`. Axes of size 1 broadcast, without being copied.
        iterations: Rounds of routing, at least 1.
        logits: The initial `[..., outputs, inputs]` logits, zero by default. Minus infinity
            switches an output off.
        weights: Broadcasts like the logits. 0 marks padding; other values are priors.
        normalize: Take the coupled mean of the votes in place of their sum.
        detach: Keep gradients out of the agreement, so that they flow through the last sum alone.
        agreement_scale: Multiplies the agreement. Where many votes add up to one capsule, each is
            so short that at 1, as in the paper, the coupling stays nearly uniform.

    Returns:
        The output capsules, and the coupling of the last iteration.

    Raises:
        ValueError: `iterations` is below 1, or `votes` has fewer than three axes.
    """
    if iterations < 1:
        raise ValueError(f"iterations must be at least 1, not {iterations}")
    if votes.dim() < 3:
        raise ValueError(f"votes must be [..., outputs, inputs, dim], not {list(votes.shape)}")
    if logits is None:
        logits = votes.new_zeros(votes.shape[:-1])
    # Matching ranks let einsum line the axes up; the added axes have size 1 and cost nothing.
    logits = logits.to(votes.dtype)[(None,) * (votes.dim() - 1 - logits.dim())]

    def route(logits: Tensor, votes: Tensor, weights: Tensor | None) -> Routed:
        coupling = logits.softmax(dim=-2)
        if weights is not None:
            coupling = coupling * weights.to(coupling.dtype)
        total = torch.einsum("...oi,...oid->...od", coupling, votes)
        if normalize:
            mass = coupling.sum(dim=-1, keepdim=True)
            total = total / mass.clamp_min(max(1e-12, torch.finfo(mass.dtype).tiny))
        return Routed(squash(total), coupling)

    def detached(tensor: Tensor) -> Tensor:
        return tensor.detach() if detach else tensor

    for _ in range(iterations - 1):
        priors = None if weights is None else detached(weights)
        capsules = route(detached(logits), detached(votes), priors).capsules
        capsules = agreement_scale * capsules
        logits = logits + torch.einsum("...od,...oid->...oi", capsules, detached(votes))
    return route(logits, votes, weights)


def route_by_gram(gram: Tensor, iterations: int, logits: Tensor, weights: Tensor) -> Tensor:
    """Route inputs that cast one vote for all outputs, from the votes' dot products alone.

    This is `dynamic_routing` with `normalize=True`. A capsule is a weighted sum of the votes, so
    its length and its agreement with each vote follow from the products, and it is never built.
    That is faster where there are fewer inputs than dimensions. It is not meant for gradients.

    Args:
        gram: `[..., inputs, inputs]`: the dot product of each pair of votes.
        iterations: Rounds of routing, at least 1.
        logits: The initial `[..., outputs, inputs]` logits.
        weights: Broadcasts like the logits. 0 marks padding; other values are priors.

    Returns:
        `[..., outputs, inputs]`: the coupling of the last iteration, before the weights.
    """
    for _ in range(iterations - 1):
        coupling = logits.softmax(dim=-2) * weights
        products = torch.einsum("...oi,...ij->...oj", coupling, gram)
        mass = coupling.sum(dim=-1, keepdim=True).clamp_min(1e-12)
        squared_length = (coupling * products).sum(dim=-1, keepdim=True).clamp_min(0)
        # `squash(total / mass)` is `total` times this factor.
        factor = squared_length.sqrt() / torch.addcmul(squared_length, mass, mass)
        logits = torch.addcmul(logits, products, factor)
    return logits.softmax(dim=-2)
