"""A training step of the capsule layers against a plain version that tiles its weights and broadcasts its sums."""

from collections.abc import Callable

import torch
from common import hardware, print_table, timed
from torch import Tensor, nn

from capsnet_core import DenseCapsules, PrimaryCapsules, margin_loss, squash

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH = 256 if DEVICE.type == "cuda" else 16


def plain_capsules(layer: DenseCapsules, inputs: Tensor) -> Tensor:
    """The benchmark's control: one small matrix product for each image, input and output."""
    tiled = layer.weight.permute(2, 0, 1, 3).repeat(len(inputs), 1, 1, 1, 1)
    votes = (inputs[:, None, :, None].repeat(1, 10, 1, 1, 1) @ tiled)[..., 0, :]
    logits = torch.zeros_like(votes[..., :1])
    for _ in range(layer.iterations):
        capsules = squash((logits.softmax(dim=1) * votes).sum(dim=2, keepdim=True))
        logits = logits + (votes * capsules).sum(dim=-1, keepdim=True)
    return capsules[:, :, 0]


def images_per_second(parameters: nn.Module, forward: Callable[[], Tensor], *, fused: bool) -> float:
    optimizer = torch.optim.AdamW(parameters.parameters(), 1e-5, fused=fused)
    labels = torch.eye(10, device=DEVICE)[torch.arange(BATCH) % 10]

    def step() -> None:
        optimizer.zero_grad()
        loss = margin_loss(forward().norm(dim=-1), labels)
        loss.backward()
        optimizer.step()
        loss.item()

    return BATCH / min(timed(step) for _ in range(6))


def main() -> None:
    stem = nn.Sequential(nn.Conv2d(1, 256, 9), nn.ReLU(), PrimaryCapsules(256, 32, 8)).to(DEVICE)
    layer, images = DenseCapsules(1152, 8, 10, 16).to(DEVICE), torch.rand(BATCH, 1, 28, 28, device=DEVICE)
    primary = stem(images).detach().requires_grad_()
    torch.testing.assert_close(layer(primary).capsules, plain_capsules(layer, primary), atol=1e-4, rtol=1e-3)
    parts: dict[str, tuple[nn.Module, Callable[[], Tensor]]] = {
        "digit capsules": (layer, lambda: primary),
        "with the convolutions": (nn.ModuleList([stem, layer]), lambda: stem(images)),
    }
    rows = []
    for name, (module, inputs) in parts.items():
        plain = images_per_second(module, lambda: plain_capsules(layer, inputs()), fused=False)  # noqa: B023
        ours = images_per_second(module, lambda: layer(inputs()).capsules, fused=True)  # noqa: B023
        rows.append({"part": name, "plain images/s": plain, "ours": ours, "ratio": ours / plain})
    print(hardware())
    print_table(rows)


if __name__ == "__main__":
    main()
