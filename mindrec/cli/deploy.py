"""The commands that put a model into production: export and serve."""

import argparse
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mindrec.cli import arguments
from mindrec.cli.data import add_reading_arguments, load_features
from mindrec.cli.text import print_lines
from mindrec.cli.update import read_events, updater_of
from mindrec.data.clock import parse_duration
from mindrec.errors import ConfigError, ModelError, needing_extra
from mindrec.models.recommender import Recommender
from mindrec.serving.arms import Challenger
from mindrec.serving.export import export
from mindrec.serving.live_model import LiveModel
from mindrec.serving.trainer import ServerTrainer, Timetable
from mindrec.storage.facts import open_store
from mindrec.storage.folder import has_model, model_folder
from mindrec.storage.schedule import Task
from mindrec.system import between
from mindrec.updates.learning import Files
from mindrec.updates.tasks import Done, log_lines, run_retraining, run_update
from mindrec.updates.untrained import is_untrained, start_folder
from mindrec.updates.watching import MAX_QUIET_SECONDS, Watch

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
    add("--set-placements", action="store_true", help="take changes of placements, likewise")
    add(
        "--console",
        action="store_true",
        help="add the pages at /console, which can change placements and roll back",
    )
    parser.set_defaults(notice=None)  # a line for every page of the console
    add(
        "--defaults",
        default="{}",
        metavar="JSON",
        help="""options for every request, such as '{"where": "stock>0", "string_ids": true}'""",
    )
    _add_updating_arguments(parser)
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


def _add_updating_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("updating")
    group.add_argument(
        "--update-every",
        metavar="DURATION",
        help="learn the live events so often, such as 1h, and train from scratch when that is due",
    )
    group.add_argument(
        "--watch",
        type=Path,
        metavar="DIR",
        help="also learn the new files in this folder",
    )
    arguments.add_keep_versions_argument(group)
    about = (
        "If --model has no model yet, the server starts from the catalogue in --items. The other "
        "flags say how to read the watched files, where that differs from the training log."
    )
    add_reading_arguments(parser.add_argument_group("files", about))
    parser.set_defaults(data=None, impressions=None)


def run_serve(args: argparse.Namespace, on_ready: Callable[[str], None] | None = None) -> None:
    """Serve a model over HTTP. Set MINDREC_API_KEY, and MINDREC_ADMIN_KEY for the console."""
    with needing_extra("serve"):
        from mindrec.serving.access import CONSOLE, Access
        from mindrec.serving.process import serve
    if args.challenger is None and (args.share is not None or args.arm_seed is not None):
        raise ConfigError("--share and --arm-seed need a --challenger")
    if args.challenger is not None and not (args.record_lists and args.events):
        log.warning("`mindrec outcomes` can compare the arms only with --record-lists and --events")
    has_admin_routes = args.console or args.set_placements
    access = Access.from_environment(is_guarded=args.no_key, has_admin_routes=has_admin_routes)
    timetable = _timetable(args)

    def announce(url: str) -> None:
        log.info("serving on %s (API page: /docs)", url)
        if args.console:
            log.info("the console is at %s%s", url, CONSOLE)
        if on_ready is not None:
            on_ready(url)

    serve(
        partial(_build_app, args, access),
        args.host,
        args.port,
        workers=args.workers,
        worker_timeout=_seconds(args.worker_timeout, "--worker-timeout"),
        loopback_only=access.api_key is None and not args.no_key,
        on_ready=announce,
        trainer=None if timetable is None else _trainer(args, timetable).run,
    )


def _timetable(args: argparse.Namespace) -> Timetable | None:
    if args.update_every is not None:
        return Timetable(_seconds(args.update_every, "--update-every"))
    if args.watch is not None or args.keep_versions is not None:
        raise ConfigError("--watch and --keep-versions need --update-every")
    return None


def _trainer(args: argparse.Namespace, timetable: Timetable) -> ServerTrainer:
    watch = None
    if args.watch is not None:
        if not args.watch.is_dir():
            raise ConfigError(f"--watch needs a folder, and {args.watch} is none")
        if args.model.resolve().is_relative_to(args.watch.resolve()):
            raise ConfigError("the model's own files would be watched: keep it outside of --watch")
        quiet_seconds = min(timetable.interval, MAX_QUIET_SECONDS)
        watch = Watch(args.watch, partial(_read_watched, args), quiet_seconds)
    updater = updater_of(args, log_lines)
    tasks: dict[Task, Callable[[], Done]] = {
        "update": partial(run_update, updater, watch),
        "retraining": partial(run_retraining, updater),
    }
    return ServerTrainer(timetable, partial(open_store, args.model, args.store), tasks)


def _read_watched(args: argparse.Namespace, path: Path, reading: dict[str, Any] | None) -> Files:
    """Read a file as `update --data` does. The flags of features are about the catalogue."""
    log_lines([f"reading {path}"])
    flags = argparse.Namespace(**vars(args) | {"data": str(path.absolute())})
    return read_events(flags, reading, log_lines)


def _start_from_catalogue(args: argparse.Namespace) -> None:
    """Give a folder without a model the untrained one of --items."""
    if args.users is not None:
        raise ConfigError("a server takes no --users: give them to `mindrec train`")
    if has_model(model_folder(args.model)):
        return
    items = load_features(args, "item", None)
    if items is None:
        raise ModelError(
            f"no model at {args.model}: train one, or start from a catalogue with --items"
        )
    start_folder(args.model, items, store=args.store)


def _seconds(duration: str, flag: str) -> float:
    seconds = parse_duration(duration, flag)
    if seconds < 1:
        raise ConfigError(f"{flag} must be at least 1s")
    return seconds


def _build_app(args: argparse.Namespace, access: Any) -> Any:
    """Open the store, load the models and return the app. Each worker does this for itself."""
    # These need the serve extra.
    from mindrec.console.routes import add_console
    from mindrec.serving.app import create_app
    from mindrec.serving.defaults import Defaults

    defaults = Defaults(args.defaults)
    writes = (
        args.events
        or args.set_items
        or args.set_placements
        or args.console
        or args.record_lists
        or args.challenger is not None
    )
    timetable = _timetable(args)
    _start_from_catalogue(args)
    store = open_store(args.model, args.store, write=writes or timetable is not None)
    load = partial(Recommender.load, device=args.device, index=args.index, store=store)
    live = LiveModel(args.model, load, store)
    if timetable is None and is_untrained(live.engine):
        log.warning("the model is untrained, and stays so without --update-every or `update`")
    if _has_long_ids(live) and not defaults.fields.get("string_ids"):
        log.info('JavaScript would round some of these ids: its callers need "string_ids": true')
    app = create_app(
        live,
        access,
        events=args.events,
        set_items=args.set_items,
        set_placements=args.set_placements or args.console,
        operate=args.console,
        record_lists=args.record_lists,
        defaults=defaults,
        challenger=None if args.challenger is None else _challenger(args, live, load),
        timetable=timetable,
    )
    if args.console:
        add_console(app, args.notice)
    return app


def _challenger(args: argparse.Namespace, main: LiveModel, load: Any) -> Challenger:
    if args.challenger.isdecimal():
        folder = main.folder
        version = int(args.challenger)
        load = partial(load, version=version)
        source = f"version {version}"
    else:
        folder = model_folder(args.challenger)
        # As seen from the main folder, since each machine may keep the two somewhere else.
        source = f"folder {os.path.relpath(folder.resolve(), main.folder.resolve())}"
    live = LiveModel(folder, load, main.store, attributes_from=main)
    share = DEFAULT_SHARE if args.share is None else args.share
    challenger = Challenger(live, source, share, args.arm_seed or 0)
    challenger.hold()
    return challenger


def _has_long_ids(live: LiveModel) -> bool:
    interactions = live.engine.interactions
    sides = (interactions.users, interactions.items)
    numbers = (side.ids_of(side.accounts()) for side in sides if side.is_integer)
    return any((abs(ids) > MAX_EXACT_IN_JAVASCRIPT).any() for ids in numbers)
