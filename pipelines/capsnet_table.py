"""Fill the table of docs/capsules.md: every task, with its controls.

On a GPU each run gets the full schedule. Finished runs are kept in --out, and others resume.
"""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import print_table

MODELS = {
    "capsnet": "",
    "cnn": "--model cnn --learning-rate 0.004",
    "1-iteration": "--iterations 1",
    "unscaled": "--agreement-scale 1",
    "detached": "--detach",
    "weak-decoder": "--reconstruction 0.003",
    "no-decoder": "--reconstruction 0",
    "unscaled-detached-weak-decoder": "--agreement-scale 1 --detach --reconstruction 0.003",
}
ERRORS = {
    "test_error": "error",
    "image_error": "either digit wrong",
    "shifted_error": "error without warps",
}


def run(task: str, model: str, seed: int, args: argparse.Namespace) -> dict[str, Any] | None:
    """Return one run's result, training it first unless it is finished or --cached is given."""
    on_gpu = torch.cuda.is_available()
    schedule = args.images or ("full" if on_gpu else "short")
    flags = args.flags.split()
    result = args.out / f"{task}-{model}-{schedule}-{seed}{''.join(flags)}" / "result.json"
    if not result.exists() and not args.cached:
        options = [*flags, *MODELS[model].split(), "--task", task, "--seed", str(seed)]
        options += ["--out", str(result.parent), "--resume"]
        if args.images:
            options += ["--images", str(args.images)]
        if on_gpu:
            options.append("--compile")
        subprocess.run(
            [sys.executable, "-m", "capsnet_core.mnist", *options], check=True, stdout=sys.stderr
        )
    return json.loads(result.read_text()) if result.exists() else None


def describe(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a row's cells: the mean errors over the seeds, with their range."""
    first = results[0]
    cells = {
        "images seen": f"{first['run']['images']:,}",
        "test images": f"{first['test_images']:,}",
    }
    for key, label in ERRORS.items():
        errors = [result[key] for result in results if key in result]
        cells[label] = f"{np.mean(errors):.2%}" if errors else ""
        if len(errors) > 1:
            cells[label] += f" ({min(errors):.2%} to {max(errors):.2%})"
    return {
        **cells,
        "seeds": len(results),
        "seconds": round(first["train_seconds"]),
        "device": first["device"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=["digits", "overlap", "affine"])
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--images", type=int, help="a short schedule of so many images")
    parser.add_argument("--flags", default="", help='for every run, as in --flags="--validate"')
    parser.add_argument(
        "--cached", action="store_true", help="print what has been run, and run nothing"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/capsnet"))
    args = parser.parse_args()
    rows = []
    for task, model in itertools.product(args.tasks, args.models):
        runs = [run(task, model, seed, args) for seed in args.seeds]
        results = [result for result in runs if result is not None]
        if results:
            rows.append({"task": task, "model": model, **describe(results)})
    print_table(rows)


if __name__ == "__main__":
    main()
