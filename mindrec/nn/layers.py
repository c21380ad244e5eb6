"""Standard layers in forms that are faster on a CPU, and label-aware attention."""

from typing import Any

import torch
from torch import Tensor, nn

MIN_LENGTH = 1e-6  # a shorter vector is scaled as if it had this length


class Relu(nn.LeakyReLU):
    """A ReLU by the leaky kernel at slope 0, whose backward pass is several times faster."""

    def __init__(self) -> None:
        super().__init__(0.0)


class Dropout(nn.Dropout):
    """A dropout that draws one random byte for each value.

    On a CPU, torch's own spends most of its time on random numbers.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not self.p:
            return input
        if input.is_cuda:
            return super().forward(input)
        words = torch.empty((input.numel() + 7) // 8, dtype=torch.int64).random_(-(2**63), None)
        dropped = round(self.p * 256)
        noise = words.view(torch.uint8)[: input.numel()].view(input.shape)
        # A byte below `dropped` becomes 0, and any other 1, which is then scaled to keep the mean.
        return input * noise.ge_(dropped).to(input.dtype).mul_(256 / (256 - dropped))


def inverse_length(vectors: Tensor) -> Tensor:
    """Return `1 / |vector|`. Multiplying by it has a cheaper backward pass than `normalize`."""
    # Clamped, because the ONNX exporter drops the addition of a tiny number.
    return (vectors * vectors).sum(dim=-1, keepdim=True).clamp_min(MIN_LENGTH**2).rsqrt()


def with_length(vectors: Tensor, lengths: Tensor) -> Tensor:
    """Scale each vector to its length in `lengths`, which broadcasts to `[..., 1]`."""
    if vectors.requires_grad:
        return _WithLength.apply(vectors, lengths)
    return vectors * (lengths * inverse_length(vectors))


class _WithLength(torch.autograd.Function):
    """`with_length`, in half as many passes over the vectors as autograd would make."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, lengths: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
        inverse = norms.clamp_min_(MIN_LENGTH).reciprocal_()
        factors = lengths * inverse
        ctx.save_for_backward(vectors, inverse, factors)
        return vectors * factors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        vectors, inverse, factors = ctx.saved_tensors
        (grad,) = grads
        buffer = grad * vectors
        along = buffer.sum(dim=-1, keepdim=True).mul_(inverse)
        # Only the part of the gradient that is across a vector can change the result.
        across = torch.addcmul(grad, vectors, along * inverse, value=-1, out=buffer)
        return across.mul_(factors), along


def argmax(values: Tensor) -> Tensor:
    """Return `values.argmax(dim=-1)`. On a CPU, NumPy's is several times faster than torch's."""
    if values.is_cuda or torch.compiler.is_compiling():
        return values.argmax(dim=-1)
    return torch.from_numpy(values.numpy().argmax(axis=-1))


def attention_weights(scores: Tensor, active: Tensor, power: float) -> Tensor:
    """Return MIND's label-aware attention, `softmax(pow(interest . label, p))` over the last axis.

    At an infinite power, the best interest gets all the weight.
    """
    if power == torch.inf:
        best = scores.masked_fill(~active, -torch.inf).argmax(dim=-1, keepdim=True)
        return torch.zeros_like(scores).scatter(-1, best, 1.0)
    # The sign is kept, or a very negative score would win at even powers.
    powered = scores.sign() * scores.abs().clamp(1e-6, 1e30 ** (1 / max(power, 1))).pow(power)
    return powered.masked_fill(~active, -torch.inf).softmax(dim=-1)


def attended_score(scores: Tensor, power: float) -> Tensor:
    """Return a soft maximum over the interests on axis 1: `log(sum(exp(p * score))) / p`.

    This is `attention="calibrated"`. Negatives choose their interest just as the label does, so
    training compares scores across interests in the way that serving will.
    """
    return scores[:, 0] if scores.shape[1] == 1 else (scores * power).logsumexp(dim=1) / power
