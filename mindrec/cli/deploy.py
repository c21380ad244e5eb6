"""The commands that look after a model in production: update, forget, export and serve."""

import argparse
import logging
import os
from functools import partial
from pathlib import Path

import torch

from mindrec.cli import arguments
from mindrec.cli.data import add_data_arguments, describe_data, load_events, load_features, summarize_data
from mindrec.cli.printing import print_lines
from mindrec.errors import ConfigError, needing_extra
from mindrec.models.recommender import Recommender
from mindrec.serving.export import export
from mindrec.serving.live_model import LiveModel
from mindrec.storage.folder import REPORT, changing, prepare_folder
from mindrec.system import between

log = logging.getLogger(__name__)


def add_update_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    add_data_arguments(parser, required=False)
    parser.add_argument("--epochs", type=int, metavar="N", help="passes over the new events")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to save (default: over --model)")


def run_update(args: argparse.Namespace) -> None:
    """Learn from new events, users and items without starting over."""
    data = load_events(args) if args.data else None
    items, users = load_features(args, "item", None), load_features(args, "user", None)
    with changing(args.model):
        model, out = arguments.load_model(args), args.out or args.model
        prepare_folder(out)
        if data:
            print_lines(describe_data(summarize_data(data.events)))
            if items is None and data.items is not None and "title" in model._fitted.item_features.columns:
                items = data.items[["item_id", "title"]]
        model.update(data.events if data else None, items, users, epochs=args.epochs).save(out)
    print_lines([f"model: {out}"])


def add_forget_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    parser.add_argument("--user", nargs="+", action="extend", required=True, metavar="ID")


def run_forget(args: argparse.Namespace) -> None:
    """Remove users' ids, histories and profiles from a model folder."""
    with changing(args.model):
        model = arguments.load_model(args)
        before = len(model._log.users)
        model.forget(args.user).save(args.model)
    if (args.model / REPORT).exists():
        log.warning("%s still shows the clicks of three unnamed users: delete it if that matters", args.model / REPORT)
    print_lines([f"users removed from {args.model}: {before - len(model._log.users):,}"])


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")


def run_export(args: argparse.Namespace) -> None:
    """Write the user tower as ONNX, the item vectors as Parquet, and the faiss index."""
    print_lines(str(args.out / name) for name in export(arguments.load_model(args), args.out))


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: loopback only")
    parser.add_argument("--port", type=between(0, 65_535), default=8000, help="0 takes any free one")


def run_serve(args: argparse.Namespace) -> None:
    """Serve a model over HTTP. Set MINDREC_API_KEY to require a key."""
    with needing_extra("serve"):
        from mindrec.serving.app import serve
    api_key = os.environ.get("MINDREC_API_KEY")
    if api_key is not None and not api_key.strip():
        raise ConfigError("MINDREC_API_KEY is empty: give it a value, or unset it to serve without a key")
    # Threads that wait for one another stall as soon as anything else wants a core, and batches are too small to gain.
    torch.set_num_threads(1)
    live = LiveModel(args.model, partial(Recommender.load, device=args.device, index=args.index))
    serve(live, args.host, args.port, api_key and api_key.strip())
