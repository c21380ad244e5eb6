"""Figures of a trained network."""

import torch
from matplotlib.figure import Figure
from sklearn.metrics import ConfusionMatrixDisplay
from torch import Tensor

from capsnet_core.mnist.model import CLASSES, CapsNet
from capsnet_core.mnist.tasks import Scenes
from capsnet_core.mnist.training import found
from capsnet_core.routing import dynamic_routing


def learning_curves(curve: list[dict[str, float]]) -> Figure:
    """Draw the training loss and error against the images seen."""
    figure = Figure((9, 3.4), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("loss", "error"), strict=True):
        axes.plot(
            [point["images"] for point in curve], [point[name] for point in curve], marker="."
        )
        axes.set(
            xlabel="images seen",
            title=f"Training {name}",
            yscale="log" if name == "loss" else "linear",
        )
    return figure


def confusion(scores: Tensor, labels: Tensor) -> Figure:
    """Draw the confusion matrix. A missed digit counts as the best class not in the scene."""
    best_wrong = scores.scatter(1, labels, -torch.inf).argmax(dim=1, keepdim=True)
    predicted = torch.where(found(scores, labels), labels, best_wrong)
    figure = Figure((6, 5.5), layout="constrained")
    ConfusionMatrixDisplay.from_predictions(
        labels.flatten().cpu(),
        predicted.flatten().cpu(),
        labels=range(CLASSES),
        ax=figure.subplots(),
        cmap="Blues",
        colorbar=False,
        values_format="d",
    )
    return figure


def rotation_curve(accuracy: dict[int, float]) -> Figure:
    """Draw the accuracy at each angle of rotation."""
    figure = Figure((5.5, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(accuracy), list(accuracy.values()), marker="o")
    axes.set(
        xlabel="rotation (degrees)",
        ylabel="accuracy",
        ylim=(0, 1),
        title="Trained on upright digits only",
    )
    return figure


@torch.no_grad()
def reconstructions(model: CapsNet, scenes: Scenes) -> Figure:
    """Draw the inputs, and under each the reconstruction of every digit that was found in it."""
    capsules = model.capsules(scenes.images())
    drawn = model.decode(capsules, capsules.norm(dim=-1).topk(scenes.labels.shape[1]).indices)
    names = ["input", *(f"capsule {place + 1}" for place in range(drawn.shape[1]))]
    return _sheet(
        torch.cat([scenes.images(), drawn], dim=1).transpose(0, 1), names, "Reconstructions"
    )


@torch.no_grad()
def dimensions(model: CapsNet, scenes: Scenes) -> Figure:
    """Draw the first digit's reconstruction as each dimension of its capsule is varied."""
    capsules = model.capsules(scenes.images()[:1])
    dim = capsules.shape[-1]
    nudges = torch.linspace(-0.25, 0.25, 11, device=capsules.device)
    offsets = torch.eye(dim, device=capsules.device)[:, None] * nudges[:, None]
    drawn = model.decode(
        capsules + offsets.view(-1, 1, dim), scenes.labels[:1, :1].expand(dim * len(nudges), 1)
    )
    names = [str(index) for index in range(dim)]
    return _sheet(
        drawn[:, 0].unflatten(0, (dim, -1)), names, "Each dimension moved from -0.25 to 0.25"
    )


@torch.no_grad()
def coupling(model: CapsNet, scenes: Scenes) -> Figure:
    """Draw how routing concentrates the primary capsules' coupling, iteration by iteration."""
    votes = model.digits.votes(model.primary_capsules(scenes.images()))
    figure = Figure((6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for iterations in range(1, 6):
        routed = dynamic_routing(votes, iterations, agreement_scale=model.digits.agreement_scale)
        largest = routed.coupling.amax(dim=1)
        strongest = largest.sort(descending=True).values.mean(dim=0)
        axes.plot(range(1, len(strongest) + 1), strongest.cpu(), label=f"iteration {iterations}")
    axes.set(xlabel="primary capsules, most decided first", ylabel="largest coupling", xscale="log")
    axes.legend()
    return figure


def _sheet(tiles: Tensor, row_names: list[str], title: str) -> Figure:
    """Draw `[rows, columns, size, size]` images as a grid."""
    rows, columns, size, _ = tiles.shape
    figure = Figure((1.2 + 0.55 * columns, 0.6 + 0.55 * rows), layout="constrained")
    axes = figure.subplots()
    axes.imshow(tiles.transpose(1, 2).reshape(rows * size, -1).cpu(), cmap="gray", vmin=0, vmax=1)
    axes.set_yticks([size * (row + 0.5) for row in range(rows)], row_names)
    axes.set(xticks=[], title=title)
    return figure
