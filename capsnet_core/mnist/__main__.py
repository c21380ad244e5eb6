"""The command `python -m capsnet_core.mnist`."""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from capsnet_core.mnist.data import load_mnist
from capsnet_core.mnist.model import AGREEMENT_SCALE, CHANNELS, RECONSTRUCTION
from capsnet_core.mnist.tasks import TASKS
from capsnet_core.mnist.training import Run
from capsnet_core.runtime.commands import Parser, between, run_command
from capsnet_core.runtime.devices import choose_device, keeping_freed_memory
from capsnet_core.runtime.files import require_writable

log = logging.getLogger("capsnet_core.mnist")


def _parser() -> Parser:
    parser = Parser(
        prog="python -m capsnet_core.mnist",
        description="Train and test the CapsNet paper's network.",
    )
    add = parser.add_argument
    add("--task", choices=TASKS, default="digits", help="single, overlapping or warped digits")
    add(
        "--model",
        choices=["capsnet", "cnn"],
        default="capsnet",
        help="cnn is a pooling control of the same size",
    )
    add("--iterations", type=between(1, 20), default=3, help="routing iterations (default: 3)")
    add(
        "--reconstruction",
        type=between(0.0, 1.0),
        default=RECONSTRUCTION,
        help="the weight of the reconstruction loss; 0 drops the decoder",
    )
    add(
        "--agreement-scale",
        type=between(0.0, 1000.0),
        default=AGREEMENT_SCALE,
        help=f"multiplies the agreement; the paper's is 1 (default: {AGREEMENT_SCALE:g})",
    )
    add("--detach", action="store_true", help="keep gradients out of the agreement")
    add(
        "--channels",
        type=int,
        choices=[32, 64, 128, CHANNELS],
        default=CHANNELS,
        help=f"the width of the CapsNet's convolutions (default: {CHANNELS}, as in the paper)",
    )
    length = parser.add_mutually_exclusive_group().add_argument
    length("--epochs", type=between(1, 2000), help="run the full schedule for so many epochs")
    length("--images", type=between(1, 10**8), help="run the short schedule for so many images")
    add("--test-images", type=between(1, 10_000), help="score only the first so many")
    add(
        "--validate",
        action="store_true",
        help="score on a held-out sixth of the training digits, for tuning",
    )
    add(
        "--learning-rate",
        type=between(1e-8, 1.0),
        help="by default 0.002 on the full schedule, and 0.001 on the short one",
    )
    add(
        "--batch-size",
        type=between(1, 4096),
        help="by default 256 on the full schedule, and 16 on the short one",
    )
    add("--seed", type=between(0, 2**32 - 1), default=0)
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add(
        "--compile",
        action="store_true",
        help="torch.compile the step, with CUDA graphs; meant for a GPU",
    )
    add("--out", type=Path, help="folder for figures and the checkpoint (default: runs/mnist-TASK)")
    add("--resume", action="store_true", help="continue from the checkpoint in --out")
    add("--json", action="store_true", help="print the result as one JSON object")
    return parser


@keeping_freed_memory()
def _run(args: argparse.Namespace) -> None:
    from capsnet_core.mnist.experiments import run_experiment  # keeps matplotlib out of --help

    device = choose_device(args.device)
    task = TASKS[args.task]
    out = args.out or Path("runs") / f"mnist-{args.task}"
    require_writable(out)
    train, test, is_sample = load_mnist()
    if args.validate:
        held = len(train.labels) // 6
        test = train.take(slice(-held, None))
        train = train.take(slice(-held))
    full = bool(args.epochs) or (device.type == "cuda" and not args.images)
    log.info("training on %s", device)
    if full:
        images = (args.epochs or task.full_epochs) * len(train.labels)
        test = test.take(slice(args.test_images))
    else:
        images = args.images or task.short_images
        test = test.take(slice(args.test_images or task.short_test_images))
        log.info("short schedule: %d images. --epochs or a GPU gives the full one", images)
    run = Run(
        task=args.task,
        model=args.model,
        iterations=args.iterations,
        reconstruction=args.reconstruction,
        images=images,
        batch_size=args.batch_size or (256 if full else 16),
        learning_rate=args.learning_rate or (2e-3 if full else 1e-3),
        seed=args.seed,
        channels=args.channels,
        agreement_scale=args.agreement_scale,
        detach=args.detach,
    )
    result = run_experiment(
        run, train.to(device), test.to(device), out, resume=args.resume, compiled=args.compile
    )
    result["schedule"] = "full" if full else "short"
    result["source"] = "a 5,000-digit sample of MNIST" if is_sample else "MNIST"
    result["scored_on"] = "validation" if args.validate else "test"
    if args.json:
        print(json.dumps(result))
    else:
        _print_result(run, result)
        print(f"figures: {out}")


def _print_result(run: Run, result: dict[str, Any]) -> None:
    print(
        f"{run.model}, {result['parameters']:,} parameters, {result['schedule']} schedule "
        f"({run.images:,} images) on {result['source']}"
    )
    print(
        f"{result['scored_on']} error: {result['test_error']:.2%} of the digits in "
        f"{result['test_images']:,} images"
    )
    if run.task == "overlap":
        print(f"images with either digit wrong: {result['image_error']:.2%}")
    if run.task == "affine":
        print(
            "the warps are generated here, not affNIST; "
            f"error with shifts alone: {result['shifted_error']:.2%}"
        )


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = _parser().parse_args(argv)
    return run_command(lambda: _run(args))


if __name__ == "__main__":
    sys.exit(main())
