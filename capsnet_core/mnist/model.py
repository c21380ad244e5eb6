"""The paper's CapsNet, and a pooling CNN of the same size as its control."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from capsnet_core.convolution import convolve
from capsnet_core.layers import DenseCapsules, PrimaryCapsules
from capsnet_core.losses import margin_loss
from capsnet_core.mnist.tasks import Scenes

CLASSES = 10
CHANNELS = 256
PRIMARY_DIM = 8
RECONSTRUCTION = 0.02
AGREEMENT_SCALE = 10.0


class CapsNet(nn.Module):
    """The paper's network, whose score for a class is the length of that class's capsule.

    A 9 x 9 convolution with 256 channels feeds 32 types of 8-D primary capsules, which are routed
    to ten 16-D digit capsules. A decoder reconstructs each digit from its capsule.

    Args:
        size: The side of an image, in pixels.
        channels: The width of both convolutions, a multiple of 8. A narrower network is faster.
        iterations: Rounds of routing.
        reconstruction: The weight of the decoder's summed squared error. At 0 there is no decoder.
        agreement_scale: Multiplies the agreement, as in `dynamic_routing`. The paper's is 1.
        detach: Keep gradients out of the agreement, which is faster and less accurate.
    """

    def __init__(
        self,
        size: int = 28,
        *,
        channels: int = CHANNELS,
        iterations: int = 3,
        reconstruction: float = RECONSTRUCTION,
        agreement_scale: float = AGREEMENT_SCALE,
        detach: bool = False,
    ) -> None:
        super().__init__()
        self.size = size
        self.reconstruction = reconstruction
        types = channels // PRIMARY_DIM
        self.conv = nn.Linear(9 * 9, channels)
        self.primary = PrimaryCapsules(channels, types, PRIMARY_DIM)
        grid = (size - 17) // 2 + 1
        self.digits = DenseCapsules(
            types * grid**2,
            PRIMARY_DIM,
            CLASSES,
            16,
            iterations=iterations,
            detach=detach,
            agreement_scale=agreement_scale,
        )
        if reconstruction:
            self.decoder = nn.Sequential(
                nn.Linear(CLASSES * 16, 512),
                nn.ReLU(),
                nn.Linear(512, 1024),
                nn.ReLU(),
                nn.Linear(1024, size**2),
                nn.Sigmoid(),
            )

    def primary_capsules(self, images: Tensor) -> Tensor:
        """Turn `[n, 1, size, size]` images into `[n, capsules, 8]`."""
        # With one input channel, a linear layer on patches is several times faster than `conv2d`.
        patches = images[:, 0].unfold(1, 9, 1).unfold(2, 9, 1).flatten(3)
        return self.primary(self.conv(patches).relu().permute(0, 3, 1, 2))

    def capsules(self, images: Tensor) -> Tensor:
        """Turn `[n, 1, size, size]` images into the `[n, 10, 16]` digit capsules."""
        return self.digits(self.primary_capsules(images)).capsules.float()

    def decode(self, capsules: Tensor, labels: Tensor) -> Tensor:
        """Reconstruct `[n, digits, size, size]`: each of `labels` from its own capsule alone."""
        masked = capsules[:, None] * _one_hot(labels)[..., None]
        return self.decoder(masked.flatten(2)).unflatten(2, (self.size, self.size))

    def forward(self, images: Tensor) -> Tensor:
        return self.capsules(images).norm(dim=-1)

    def loss(self, scenes: Scenes) -> tuple[Tensor, Tensor]:
        """Return the loss, and the class scores that it came from."""
        capsules = self.capsules(scenes.images())
        lengths = capsules.norm(dim=-1)
        loss = margin_loss(lengths, _one_hot(scenes.labels).sum(dim=1))
        if self.reconstruction:
            squared = (self.decode(capsules, scenes.labels) - scenes.parts).square()
            loss = loss + self.reconstruction * squared.sum(dim=(2, 3)).mean()
        return loss, lengths.detach()


class WinogradConv2d(nn.Conv2d):
    """A convolution that keeps its input's size, and is computed by `convolve`."""

    def forward(self, features: Tensor) -> Tensor:
        assert self.bias is not None
        padded = functional.pad(features, [self.kernel_size[0] // 2] * 4)
        weight = self.weight.permute(2, 3, 1, 0).contiguous()
        maps = convolve(padded, weight, self.bias, stride=1)
        return maps.contiguous(memory_format=torch.channels_last)


class PoolingCnn(nn.Module):
    """A pooling CNN with as many parameters as the paper's CapsNet without its decoder."""

    def __init__(self, size: int = 28) -> None:
        super().__init__()
        with torch.device("meta"):
            budget = count_parameters(CapsNet(size, reconstruction=0))
        convolutions = nn.Sequential(
            nn.Conv2d(1, 64, 5, padding=2),
            nn.MaxPool2d(2),
            nn.ReLU(),
            WinogradConv2d(64, 128, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
        )
        features = 128 * (size // 4) ** 2
        hidden = (budget - count_parameters(convolutions)) // (features + 1 + CLASSES)
        convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.layers = nn.Sequential(
            convolutions, nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images).float()

    def loss(self, scenes: Scenes) -> tuple[Tensor, Tensor]:
        """Return the loss, and the class scores that it came from."""
        scores = self(scenes.images())
        targets = _one_hot(scenes.labels).mean(dim=1)
        return functional.cross_entropy(scores, targets), scores.detach()


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _one_hot(labels: Tensor) -> Tensor:
    return (labels[..., None] == torch.arange(CLASSES, device=labels.device)).float()
