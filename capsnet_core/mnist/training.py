"""The training loop, and scoring."""

import logging
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from capsnet_core.mnist.data import Digits
from capsnet_core.mnist.model import AGREEMENT_SCALE, CHANNELS, CapsNet, PoolingCnn
from capsnet_core.mnist.tasks import TASKS, Scenes
from capsnet_core.runtime import SetupError
from capsnet_core.runtime.devices import mixed_precision
from capsnet_core.runtime.files import load_checkpoint, save_checkpoint

log = logging.getLogger(__name__)

Classifier = CapsNet | PoolingCnn
CURVE_POINTS = 30
WEIGHT_DECAY = 0.05
WARMUP = 0.05  # as a share of all steps
# A faster start can drive capsules to length 1, where squash has no gradient to bring them back.
MIN_WARMUP_STEPS = 150
# A checkpoint that does not record these settings was trained with these values.
UNRECORDED_SETTINGS = {"channels": 256, "agreement_scale": 1.0, "detach": True}


@dataclass(frozen=True)
class Run:
    """Everything that decides a run's result."""

    task: str
    model: str
    iterations: int
    reconstruction: float
    images: int
    batch_size: int
    learning_rate: float
    seed: int
    channels: int = CHANNELS
    agreement_scale: float = AGREEMENT_SCALE
    detach: bool = False

    def build(self, device: torch.device) -> Classifier:
        """Build the untrained model."""
        torch.manual_seed(self.seed)
        size = TASKS[self.task].size
        if self.model == "cnn":
            return PoolingCnn(size).to(device)
        model = CapsNet(
            size,
            channels=self.channels,
            iterations=self.iterations,
            reconstruction=self.reconstruction,
            agreement_scale=self.agreement_scale,
            detach=self.detach,
        )
        return model.to(device)


def found(scores: Tensor, labels: Tensor) -> Tensor:
    """Return whether each true digit is in the top `d` scores, for scenes of `d` digits."""
    return (labels[:, :, None] == scores.topk(labels.shape[1]).indices[:, None]).any(dim=2)


@torch.no_grad()
def predict(model: Classifier, scenes: Scenes) -> Tensor:
    """Return the `[n, 10]` class scores."""
    batches = scenes.images().split(500 if scenes.parts.is_cuda else 50)
    return torch.cat([model(images) for images in batches])


def train(
    model: Classifier,
    run: Run,
    digits: Digits,
    checkpoint: Path,
    *,
    resume: bool = False,
    compiled: bool = False,
) -> list[dict[str, float]]:
    """Train by AdamW, with a warm-up and cosine decay.

    Returns:
        The learning curve. The checkpoint is saved at each of its points, and `resume` continues
        from there exactly as an unbroken run would.
    """
    device = digits.images.device
    optimizer = torch.optim.AdamW(
        model.parameters(), run.learning_rate, weight_decay=WEIGHT_DECAY, fused=True
    )
    generator = torch.Generator(device).manual_seed(run.seed)
    steps = math.ceil(run.images / run.batch_size)
    warmup = max(WARMUP * steps, MIN_WARMUP_STEPS)
    count = len(digits.labels)
    passes = math.ceil(steps * run.batch_size / count)
    order = torch.cat(
        [torch.randperm(count, generator=generator, device=device) for _ in range(passes)]
    )
    batches = order[: steps * run.batch_size].view(steps, -1)
    stages = torch.arange(steps).tensor_split(min(steps, CURVE_POINTS))
    identity = {**asdict(run), "train_images": count, "device": device.type}
    curve: list[dict[str, float]] = []
    if resume and checkpoint.exists():
        state = load_checkpoint(checkpoint)
        _require_same_run(checkpoint, UNRECORDED_SETTINGS | state["run"], identity)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        generator.set_state(state["generator"])
        curve = state["curve"]
        log.info("resuming after %d images", curve[-1]["images"])
    elif resume:
        log.info("no checkpoint at %s: starting from the beginning", checkpoint)

    loss_of = torch.compile(model.loss, mode="reduce-overhead") if compiled else model.loss
    done = int(curve[-1]["images"]) if curve else 0
    with tqdm(total=batches.numel(), initial=done, unit="image", disable=None, leave=False) as bar:
        for stage in stages[len(curve) :]:
            started = time.perf_counter()
            totals = torch.zeros(2, device=device)
            for step in stage.tolist():
                share = (step + 0.5) / steps
                rate = min((step + 0.5) / warmup, (1 + math.cos(math.pi * share)) / 2)
                optimizer.param_groups[0]["lr"] = run.learning_rate * rate
                scenes = TASKS[run.task].scenes(digits, batches[step], generator)
                optimizer.zero_grad()
                with mixed_precision(device):
                    loss, scores = loss_of(scenes)
                missed = ~found(scores, scenes.labels)
                totals += torch.stack([loss.detach(), missed.float().mean()])
                loss.backward()
                optimizer.step()
                bar.update(run.batch_size)
            mean_loss, error = (totals / len(stage)).tolist()
            if not math.isfinite(mean_loss):
                raise SetupError("the loss is no longer finite: lower --learning-rate")
            done += len(stage) * run.batch_size
            curve.append(
                {
                    "images": done,
                    "loss": mean_loss,
                    "error": error,
                    "seconds": time.perf_counter() - started,
                }
            )
            log.info("%d images: loss %.4f, training error %.2f%%", done, mean_loss, 100 * error)
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "curve": curve,
                "run": identity,
                "generator": generator.get_state(),
            }
            save_checkpoint(state, checkpoint)
    return curve


def _require_same_run(checkpoint: Path, saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    changed = [f"{name} ({saved[name]})" for name, value in wanted.items() if saved[name] != value]
    if changed:
        raise SetupError(
            f"{checkpoint} is from a run with another {', '.join(changed)}: "
            "give the same settings, or drop --resume"
        )
