"""Flags that several commands share.

What needs torch is imported where it is used, so that `mindrec inspect` starts without it.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mindrec.system import between

if TYPE_CHECKING:
    from mindrec.models.recommender import Recommender

# A parser, or a group of its flags. argparse has no public name for this.
Flags = argparse._ActionsContainer  # noqa: SLF001


def comma_list(text: str) -> list[str]:
    """Split a flag's value at its commas."""
    return [part.strip() for part in text.split(",") if part.strip()]


def add_runtime_arguments(parser: Flags) -> None:
    """Add the flags that say where a model runs."""
    from mindrec.retrieval.choice import INDEXES

    parser.add_argument(
        "--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)"
    )
    parser.add_argument("--index", choices=INDEXES, help="how items are searched")


def add_store_argument(parser: Flags) -> None:
    """Add the flag that names a folder's store."""
    parser.add_argument(
        "--store",
        metavar="URL",
        help="a PostgreSQL database for the folder's facts (default: MINDREC_STORE, which also "
        "keeps a password off the command line, or else the folder's own store)",
    )


def add_keep_versions_argument(parser: Flags) -> None:
    """Add the flag of the commands that save a new version."""
    from mindrec.storage.saving import MAX_KEPT_VERSIONS
    from mindrec.storage.versions import KEPT_VERSIONS

    parser.add_argument(
        "--keep-versions",
        type=between(1, MAX_KEPT_VERSIONS),
        metavar="N",
        help=f"how many versions the folder keeps from now on ({KEPT_VERSIONS} at first)",
    )


def add_folder_and_store_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that name a model folder and its store."""
    parser.add_argument("--model", type=Path, required=True, metavar="DIR", help="a saved model")
    add_store_argument(parser)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `load_model` reads."""
    add_folder_and_store_arguments(parser)
    add_runtime_arguments(parser)


def load_model(args: argparse.Namespace) -> "Recommender":
    """Open the model that the flags name."""
    from mindrec.models.recommender import Recommender

    return Recommender.load(args.model, device=args.device, index=args.index, store=args.store)
