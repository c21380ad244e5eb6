"""The `mindrec` command. This package only parses flags, calls the library, and prints."""

import sys
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any

from mindrec.cli.help import ESSENTIALS, add_help_flags
from mindrec.errors import MindrecError, UpdateRefusedError
from mindrec.system import Parser, run_command
from mindrec.version import __version__

# Bad input exits with 2. A nightly job has to tell that from an update that failed its check.
REFUSED = 3


class _Deferred:
    # A function whose module is imported when it is first used, as most of them bring torch. Its
    # docstring is that function's.

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, argument: Any) -> None:
        resolve_name(self._name)(argument)

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        return resolve_name(self._name).__doc__


def _command(
    module: str, add_arguments: str = "add_arguments", run: str = "run"
) -> tuple[Callable[[Any], None], Callable[[Any], None]]:
    prefix = f"mindrec.cli.{module}:"
    return _Deferred(prefix + add_arguments), _Deferred(prefix + run)


# For each command: the function that adds its flags, and the one that runs it. The docstring of
# the second is the command's help.
COMMANDS = {
    "inspect": _command("inspecting"),
    "train": _command("train"),
    "evaluate": _command("evaluate"),
    "recommend": _command("recommend", "add_recommend_arguments", "run_recommend"),
    "explain": _command("recommend", "add_explain_arguments", "run_explain"),
    "why-not": _command("questions", "add_why_not_arguments", "run_why_not"),
    "shelves": _command("recommend", "add_shelves_arguments", "run_shelves"),
    "page": _command("placements", "add_page_arguments", "run_page"),
    "similar": _command("questions", "add_similar_arguments", "run_similar"),
    "score": _command("questions", "add_score_arguments", "run_score"),
    "audience": _command("questions", "add_audience_arguments", "run_audience"),
    "vectors": _command("questions", "add_vectors_arguments", "run_vectors"),
    "update": _command("update"),
    "set-items": _command("changes", "add_set_items_arguments", "run_set_items"),
    "placements": _command("placements"),
    "forget": _command("changes", "add_forget_arguments", "run_forget"),
    "export-user": _command("keeping", "add_export_user_arguments", "run_export_user"),
    "export-events": _command("keeping", "add_export_events_arguments", "run_export_events"),
    "retention": _command("keeping", "add_retention_arguments", "run_retention"),
    "versions": _command("operations", "add_versions_arguments", "run_versions"),
    "rollback": _command("operations", "add_rollback_arguments", "run_rollback"),
    "store": _command("operations", "add_store_arguments", "run_store"),
    "outcomes": _command("outcomes"),
    "export": _command("deploy", "add_export_arguments", "run_export"),
    "serve": _command("deploy", "add_serve_arguments", "run_serve"),
    "demo": _command("demo"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    parser = Parser(prog="mindrec", description="Multi-interest recommendation by capsule routing.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    words = sys.argv[1:] if argv is None else argv
    for name in words[:1] if words and words[0] in COMMANDS else COMMANDS:
        add_arguments, run = COMMANDS[name]
        summary = (run.__doc__ or "").partition("\n")[0]
        subparser = commands.add_parser(name, help=summary, description=run.__doc__, add_help=False)
        add_help_flags(subparser, ESSENTIALS.get(name))
        add_arguments(subparser)
    args = parser.parse_args(argv)
    _, run = COMMANDS[args.command]
    was_refused = False

    def command() -> None:
        nonlocal was_refused
        try:
            run(args)
        except UpdateRefusedError:
            was_refused = True
            raise

    is_quiet = args.command != "inspect" and _is_later_worker()
    status = run_command(command, MindrecError, quiet=is_quiet)
    return REFUSED if was_refused else status


def _is_later_worker() -> bool:
    """Tell whether torchrun has started another process first, which alone reports progress."""
    from mindrec.training.distributed import launched

    return launched().rank > 0
