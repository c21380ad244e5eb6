"""The `mindrec` command: parsing and printing only."""

from collections.abc import Sequence

from mindrec.cli import deploy, evaluate, recommend, train
from mindrec.errors import MindrecError
from mindrec.storage.folder import library_version
from mindrec.system import Parser, run_command
from mindrec.training.workers import launched_rank

COMMANDS = {
    "train": (train.add_arguments, train.run),
    "evaluate": (evaluate.add_arguments, evaluate.run),
    "recommend": (recommend.add_recommend_arguments, recommend.run_recommend),
    "explain": (recommend.add_explain_arguments, recommend.run_explain),
    "update": (deploy.add_update_arguments, deploy.run_update),
    "forget": (deploy.add_forget_arguments, deploy.run_forget),
    "export": (deploy.add_export_arguments, deploy.run_export),
    "serve": (deploy.add_serve_arguments, deploy.run_serve),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="mindrec", description="Multi-interest recommendation by capsule routing.")
    parser.add_argument("--version", action="version", version=library_version())
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (add_arguments, run) in COMMANDS.items():
        add_arguments(commands.add_parser(name, help=run.__doc__, description=run.__doc__))
    args = parser.parse_args(argv)
    return run_command(lambda: COMMANDS[args.command][1](args), MindrecError, quiet=launched_rank() > 0)
