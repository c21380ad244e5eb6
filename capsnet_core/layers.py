"""Capsule layers."""

import torch
from torch import Tensor, nn

from capsnet_core.convolution import convolve
from capsnet_core.routing import Routed, dynamic_routing, squash

CPU_BATCH = 24  # a CPU routes so many images at a time, whose votes stay in its cache


class PrimaryCapsules(nn.Module):
    """A convolution whose output channels are read as capsules, and squashed.

    Args:
        in_channels: The channels of the input.
        types: How many capsules there are at each position of the output grid.
        dim: The width of a capsule.
        kernel_size: The side of the square kernel. There is no padding.
        stride: The step between positions.
    """

    def __init__(
        self, in_channels: int, types: int, dim: int, *, kernel_size: int = 9, stride: int = 2
    ) -> None:
        super().__init__()
        self.dim = dim
        self.stride = stride
        bound = (in_channels * kernel_size**2) ** -0.5
        shape = (kernel_size, kernel_size, in_channels, types * dim)
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(types * dim).uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        """Turn feature maps into capsules.

        Args:
            features: `[batch, in_channels, height, width]`.

        Returns:
            `[batch, positions * types, dim]`, with each capsule shorter than 1.
        """
        maps = convolve(features, self.weight, self.bias, self.stride)
        return squash(maps.permute(0, 2, 3, 1).reshape(len(features), -1, self.dim))


class DenseCapsules(nn.Module):
    """A fully connected capsule layer, in which every input votes for every output.

    Each pair has a matrix of its own, `vote[o, i] = input[i] @ W[i, o]`, and the votes are routed
    by agreement.

    Args:
        inputs: The number of input capsules.
        in_dim: The width of an input capsule.
        outputs: The number of output capsules.
        out_dim: The width of an output capsule.
        iterations: Rounds of routing, at least 1.
        detach: Keep gradients out of the agreement, as in `dynamic_routing`.
        agreement_scale: Multiplies the agreement, as in `dynamic_routing`.
    """

    def __init__(
        self,
        inputs: int,
        in_dim: int,
        outputs: int,
        out_dim: int,
        *,
        iterations: int = 3,
        detach: bool = False,
        agreement_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.iterations = iterations
        self.detach = detach
        self.agreement_scale = agreement_scale
        # Routing starts with couplings of 1 / outputs. At this spread, inputs of unit length then
        # give a sum of votes of about unit length, where squash is neither flat nor saturated.
        spread = outputs / (inputs * out_dim) ** 0.5
        self.weight = nn.Parameter(torch.randn(inputs, in_dim, outputs, out_dim) * spread)

    def votes(self, capsules: Tensor) -> Tensor:
        """Compute every input's vote for every output.

        Args:
            capsules: `[batch, inputs, in_dim]`.

        Returns:
            `[batch, outputs, inputs, out_dim]`.
        """
        products = torch.bmm(capsules.transpose(0, 1), self.weight.flatten(2)).transpose(0, 1)
        # This is faster than einsum: with the batch axis first, the backward pass reorders one
        # image's gradient at a time, which fits in the cache.
        return products.unflatten(2, self.weight.shape[2:]).transpose(1, 2).contiguous()

    def forward(self, capsules: Tensor) -> Routed:
        """Route the inputs to the outputs.

        Args:
            capsules: `[batch, inputs, in_dim]`.

        Returns:
            The `[batch, outputs, out_dim]` capsules, with the coupling that made them.
        """
        is_plain_cpu = capsules.device.type == "cpu" and not torch.compiler.is_compiling()
        batches = capsules.split(CPU_BATCH) if is_plain_cpu else [capsules]
        parts = [
            dynamic_routing(
                self.votes(batch),
                self.iterations,
                detach=self.detach,
                agreement_scale=self.agreement_scale,
            )
            for batch in batches
        ]
        return Routed(*map(torch.cat, zip(*parts, strict=True)))
