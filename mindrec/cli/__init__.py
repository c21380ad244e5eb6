"""The `mindrec` command. This package only parses flags, calls the library, and prints."""

from collections.abc import Sequence

from mindrec.cli import (
    changes,
    deploy,
    evaluate,
    operations,
    outcomes,
    questions,
    recommend,
    train,
    update,
)
from mindrec.cli.help import ESSENTIALS, add_help_flags
from mindrec.errors import MindrecError, UpdateRefusedError
from mindrec.system import Parser, run_command
from mindrec.training.distributed import launched
from mindrec.version import __version__

# Bad input exits with 2. A nightly job has to tell that from an update that failed its check.
REFUSED = 3

# For each command: the function that adds its flags, and the one that runs it. The docstring of
# the second is the command's help.
COMMANDS = {
    "train": (train.add_arguments, train.run),
    "evaluate": (evaluate.add_arguments, evaluate.run),
    "recommend": (recommend.add_recommend_arguments, recommend.run_recommend),
    "explain": (recommend.add_explain_arguments, recommend.run_explain),
    "shelves": (recommend.add_shelves_arguments, recommend.run_shelves),
    "similar": (questions.add_similar_arguments, questions.run_similar),
    "score": (questions.add_score_arguments, questions.run_score),
    "audience": (questions.add_audience_arguments, questions.run_audience),
    "vectors": (questions.add_vectors_arguments, questions.run_vectors),
    "update": (update.add_arguments, update.run),
    "set-items": (changes.add_set_items_arguments, changes.run_set_items),
    "forget": (changes.add_forget_arguments, changes.run_forget),
    "versions": (operations.add_versions_arguments, operations.run_versions),
    "rollback": (operations.add_rollback_arguments, operations.run_rollback),
    "store": (operations.add_store_arguments, operations.run_store),
    "outcomes": (outcomes.add_arguments, outcomes.run),
    "export": (deploy.add_export_arguments, deploy.run_export),
    "serve": (deploy.add_serve_arguments, deploy.run_serve),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    parser = Parser(prog="mindrec", description="Multi-interest recommendation by capsule routing.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (add_arguments, run) in COMMANDS.items():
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

    # Under torchrun, only the first process reports progress.
    status = run_command(command, MindrecError, quiet=launched().rank > 0)
    return REFUSED if was_refused else status
