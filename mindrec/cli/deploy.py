"""The commands that put a model into production: export and serve."""

import argparse
import logging
import os
from functools import partial
from pathlib import Path
from typing import Any

from mindrec.cli import arguments
from mindrec.cli.printing import print_lines
from mindrec.data.clock import parse_duration
from mindrec.errors import ConfigError, needing_extra
from mindrec.models.recommender import Recommender
from mindrec.serving.arms import Challenger
from mindrec.serving.export import export
from mindrec.serving.live_model import LiveModel
from mindrec.storage.facts import open_store
from mindrec.storage.folder import model_folder
from mindrec.system import between

log = logging.getLogger(__name__)

DEFAULT_SHARE = 0.1
MAX_EXACT_IN_JAVASCRIPT = 2**53 - 1


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="an empty folder, or an earlier export",
    )


def run_export(args: argparse.Namespace) -> None:
    """Write the user tower as ONNX, the item vectors as Parquet, and the faiss index."""
    print_lines(
        str(args.out / name) for name in export(arguments.load_model(args).engine, args.out)
    )


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: loopback. Any other needs MINDREC_API_KEY")
    add(
        "--no-key",
        action="store_true",
        help="listen on such a host without a key, so that anyone who reaches it can use it",
    )
    add("--port", type=between(0, 65_535), default=8000, help="0 takes any free one")
    add(
        "--workers",
        type=between(1, 256),
        default=1,
        metavar="N",
        help="processes, each of which holds the model and uses one core (default: 1)",
    )
    add(
        "--worker-timeout",
        default="30s",
        metavar="DURATION",
        help="replace a worker that has hung for so long (default: 30s)",
    )
    add("--events", action="store_true", help="take POST /events, which writes to the store")
    add("--set-items", action="store_true", help="take POST /items, which writes to the store")
    add(
        "--defaults",
        default="{}",
        metavar="JSON",
        help="""options for every request, such as '{"where": "stock>0", "string_ids": true}'""",
    )
    add = parser.add_argument_group("measuring outcomes").add_argument
    add(
        "--record-lists",
        action="store_true",
        help="keep the served lists in the store, for `mindrec outcomes`",
    )
    add(
        "--challenger",
        metavar="OTHER",
        help="a second model for an A/B test: a folder, or the number of a version of --model",
    )
    add(
        "--share",
        type=between(0.0, 1),
        metavar="F",
        help=f"of the users, for the challenger (default: {DEFAULT_SHARE})",
    )
    add(
        "--arm-seed",
        type=between(0, 10**9),
        metavar="N",
        help="chooses those users: the same on all servers, and new for each test (default: 0)",
    )


def run_serve(args: argparse.Namespace) -> None:
    """Serve a model over HTTP. Set MINDREC_API_KEY to require a key."""
    with needing_extra("serve"):
        from mindrec.serving.process import serve
    if args.challenger is None and (args.share is not None or args.arm_seed is not None):
        raise ConfigError("--share and --arm-seed need a --challenger")
    if args.challenger is not None and not (args.record_lists and args.events):
        log.warning("`mindrec outcomes` can compare the arms only with --record-lists and --events")
    api_key = _api_key()
    if args.no_key and api_key is not None:
        raise ConfigError("MINDREC_API_KEY is set: unset it, or leave out --no-key")
    build_app = partial(_build_app, args, api_key)
    loopback_only = api_key is None and not args.no_key
    serve(
        build_app,
        args.host,
        args.port,
        workers=args.workers,
        worker_timeout=_seconds(args.worker_timeout, "--worker-timeout"),
        loopback_only=loopback_only,
    )


def _seconds(duration: str, flag: str) -> float:
    seconds = parse_duration(duration, flag)
    if seconds < 1:
        raise ConfigError(f"{flag} must be at least 1s")
    return seconds


def _build_app(args: argparse.Namespace, api_key: str | None) -> Any:
    """Open the store, load the models and return the app. Each worker does this for itself."""
    # These need the serve extra.
    from mindrec.serving.app import create_app
    from mindrec.serving.defaults import Defaults

    defaults = Defaults(args.defaults)
    writes = args.events or args.set_items or args.record_lists or args.challenger is not None
    store = open_store(args.model, args.store, write=writes)
    load = partial(Recommender.load, device=args.device, index=args.index, store=store)
    live = LiveModel(args.model, load, store)
    if _has_long_ids(live) and not defaults.fields.get("string_ids"):
        log.info('JavaScript would round some of these ids: its callers need "string_ids": true')
    return create_app(
        live,
        api_key,
        events=args.events,
        set_items=args.set_items,
        record_lists=args.record_lists,
        defaults=defaults,
        challenger=None if args.challenger is None else _challenger(args, live, load),
    )


def _challenger(args: argparse.Namespace, main: LiveModel, load: Any) -> Challenger:
    if args.challenger.isdecimal():
        folder = main.folder
        version = int(args.challenger)
        load = partial(load, version=version)
        name = f"version {version}"
    else:
        folder = model_folder(args.challenger)
        # As seen from the main folder, since each machine may keep the two somewhere else.
        name = f"folder {os.path.relpath(folder.resolve(), main.folder.resolve())}"
    live = LiveModel(folder, load, main.store, attributes_from=main)
    share = DEFAULT_SHARE if args.share is None else args.share
    challenger = Challenger(live, name, share, args.arm_seed or 0)
    challenger.hold()
    return challenger


def _has_long_ids(live: LiveModel) -> bool:
    interactions = live.engine.interactions
    sides = (interactions.users, interactions.items)
    numbers = (side.ids_of(side.accounts()) for side in sides if side.is_integer)
    return any((abs(ids) > MAX_EXACT_IN_JAVASCRIPT).any() for ids in numbers)


def _api_key() -> str | None:
    key = os.environ.get("MINDREC_API_KEY")
    if key is None:
        return None
    if not key.strip():
        raise ConfigError(
            "MINDREC_API_KEY is empty: give it a value, or unset it to serve without a key"
        )
    return key.strip()
