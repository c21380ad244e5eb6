"""Time a CapsNet training step against a plain version of the same network.

The plain one uses `conv2d`, tiled weights for the votes, and broadcast sums.
"""

from collections.abc import Callable

import torch
from common import hardware, print_table, timed
from torch import Tensor, nn

from capsnet_core import DenseCapsules, margin_loss, squash
from capsnet_core.mnist.model import CapsNet
from capsnet_core.runtime.devices import keeping_freed_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH = 256 if DEVICE.type == "cuda" else 16


def plain_capsules(layer: DenseCapsules, inputs: Tensor) -> Tensor:
    """Route the plain way, with one small matrix product for each image, input and output."""
    tiled = layer.weight.permute(2, 0, 1, 3).repeat(len(inputs), 1, 1, 1, 1)
    votes = (inputs[:, None, :, None].repeat(1, 10, 1, 1, 1) @ tiled)[..., 0, :]
    logits = torch.zeros_like(votes[..., :1])
    for _ in range(layer.iterations):
        capsules = squash((logits.softmax(dim=1) * votes).sum(dim=2, keepdim=True))
        logits = logits + layer.agreement_scale * (votes * capsules).sum(dim=-1, keepdim=True)
    return capsules[:, :, 0]


def images_per_second(
    parameters: nn.Module, forward: Callable[[], Tensor], *, fused: bool
) -> float:
    """Return the rate of the fastest of eight training steps."""
    optimizer = torch.optim.AdamW(parameters.parameters(), 1e-5, fused=fused)
    labels = torch.eye(10, device=DEVICE)[torch.arange(BATCH) % 10]

    def step() -> None:
        optimizer.zero_grad()
        loss = margin_loss(forward().norm(dim=-1), labels)
        loss.backward()
        optimizer.step()
        loss.item()

    return BATCH / min(timed(step) for _ in range(8))


@keeping_freed_memory()
def main() -> None:
    model = CapsNet(reconstruction=0).to(DEVICE)
    images = torch.rand(BATCH, 1, 28, 28, device=DEVICE)
    first = nn.Conv2d(1, 256, 9).to(DEVICE)
    second = nn.Conv2d(256, 256, 9, 2).to(DEVICE)
    first.load_state_dict({"weight": model.conv.weight.view(256, 1, 9, 9), "bias": model.conv.bias})
    second.load_state_dict(
        {"weight": model.primary.weight.permute(3, 2, 0, 1), "bias": model.primary.bias}
    )

    def plain_network() -> Tensor:
        maps = second(first(images).relu())
        return plain_capsules(model.digits, squash(maps.permute(0, 2, 3, 1).reshape(BATCH, -1, 8)))

    torch.testing.assert_close(model.capsules(images), plain_network(), atol=1e-4, rtol=1e-3)
    digits = model.digits
    primary = model.primary_capsules(images).detach().requires_grad_()
    speeds = {
        "digit capsules": (
            images_per_second(digits, lambda: plain_capsules(digits, primary), fused=False),
            images_per_second(digits, lambda: digits(primary).capsules, fused=True),
        ),
        "with the convolutions": (
            images_per_second(nn.ModuleList([first, second, digits]), plain_network, fused=False),
            images_per_second(model, lambda: model.capsules(images), fused=True),
        ),
    }
    print(hardware())
    print_table(
        [
            {"part": part, "plain images/s": plain, "ours": ours, "ratio": ours / plain}
            for part, (plain, ours) in speeds.items()
        ]
    )


if __name__ == "__main__":
    main()
