"""Fill the table of docs/capsules.md: every task, with its controls.

On a GPU each run gets the full schedule. Finished runs are kept in --out, and unfinished ones resume.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from common import print_table

MODELS = {
    "capsnet": [],
    "cnn": ["--model", "cnn"],
    "1-iteration": ["--iterations", "1"],
    "no-decoder": ["--reconstruction", "0"],
    "1-iteration-no-decoder": ["--iterations", "1", "--reconstruction", "0"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=["digits", "overlap", "affine"])
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--images", type=int, help="a short schedule of so many images, scored on 2,000")
    parser.add_argument("--cached", action="store_true", help="print what has been run, and run nothing")
    parser.add_argument("--out", type=Path, default=Path("runs/capsnet"))
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    schedule = str(args.images or ("full" if on_gpu else "short"))
    options = (["--images", schedule, "--test-images", "2000"] if args.images else []) + ["--compile"] * on_gpu
    rows = []
    for task in args.tasks:
        for model in args.models:
            results = []
            for seed in args.seeds:
                folder = args.out / f"{task}-{model}-{schedule}-{seed}"
                if not (folder / "result.json").exists() and not args.cached:
                    command = [
                        "--task",
                        task,
                        "--seed",
                        str(seed),
                        "--out",
                        str(folder),
                        "--resume",
                        *MODELS[model],
                        *options,
                    ]
                    subprocess.run(
                        [sys.executable, "-m", "capsnet_core.mnist", *command], check=True, stdout=sys.stderr
                    )
                if (folder / "result.json").exists():
                    results.append(json.loads((folder / "result.json").read_text()))
            if results:
                first = results[0]
                row = {
                    "task": task,
                    "model": model,
                    "images seen": f"{first['run']['images']:,}",
                    "test images": f"{first['test_images']:,}",
                }
                for key, label in {
                    "test_error": "error",
                    "image_error": "either digit wrong",
                    "shifted_error": "error without warps",
                }.items():
                    row[label] = f"{np.mean([result[key] for result in results]):.2%}" if key in first else ""
                rows.append(
                    {**row, "seeds": len(results), "seconds": round(first["train_seconds"]), "device": first["device"]}
                )
    print_table(rows)


if __name__ == "__main__":
    main()
