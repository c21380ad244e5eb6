"""A short `--help` for the commands that have many flags, and `--help-all` for the rest."""

import argparse
from typing import Any, NamedTuple


class Essentials(NamedTuple):
    """What a newcomer needs of a command: its most used flags, and the arguments of some calls."""

    flags: str
    examples: tuple[str, ...]


_WHOSE = "--model --user --history"
ESSENTIALS = {
    "inspect": Essentials(
        "--as --rows --user-col --item-col --time-col --event-col --guests --where --sheet --items",
        ("orders.csv", "orders.csv --items catalogue.csv --where 'Quantity>0'", "catalogue.xlsx"),
    ),
    "train": Essentials(
        "--data --user-col --item-col --time-col --where --items --out --split --repeats "
        "--time-budget --device",
        ("--data demo", "--data orders.csv --items catalogue.csv --split time --out runs/shop"),
    ),
    "evaluate": Essentials(
        "--model --data --split --at -k --repeats --lists --replay --replay-by --json",
        ("--model runs/shop", "--model runs/shop --data next-week.csv"),
    ),
    "recommend": Essentials(
        f"{_WHOSE} --all -k --when --repeats --where --exclude --attributes --json --out",
        ("--model runs/demo --user 196", "--model runs/demo --all --out lists.parquet"),
    ),
    "explain": Essentials(
        f"{_WHOSE} -k --clicks --reasons --repeats --where --json",
        ("--model runs/demo --user 196",),
    ),
    "why-not": Essentials(
        f"{_WHOSE} --item --placement -k --repeats --where --json",
        ("--model runs/demo --user 196 --item 50",),
    ),
    "shelves": Essentials(
        f"{_WHOSE} -k --repeats --where --attributes --json",
        ("--model runs/demo --history 50,181,172",),
    ),
    "page": Essentials(
        f"{_WHOSE} --placements --visitor --context --attributes --json --out",
        ("--model runs/demo --placements home,sale --user 196",),
    ),
    "similar": Essentials(
        "--model --item --all --user --placement -k --where --attributes --json --out",
        ("--model runs/demo --item 50", "--model runs/demo --item 50 --user 196"),
    ),
    "serve": Essentials(
        "--model --host --port --workers --events --update-every --record-lists --console "
        "--defaults",
        ("--model runs/demo", "--model runs/shop --events --update-every 1h"),
    ),
    "update": Essentials(
        "--model --data --items --impressions --out --force",
        ("--model runs/shop --data today.csv",),
    ),
}


def add_help_flags(parser: argparse.ArgumentParser, essentials: Essentials | None) -> None:
    """Add `--help` and `--help-all`. They show the same for a command without `essentials`."""
    add = parser.add_argument
    if essentials is None:
        add("-h", "--help", "--help-all", action="help", help="show this help")
        return
    add("-h", "--help", action=_ShortHelp, const=essentials, nargs=0, help="show the main flags")
    add("--help-all", action="help", help="show all flags")


class _ShortHelp(argparse.Action):
    """Prints the `Essentials` that it has as its `const`, and exits."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        # argparse has no public way to look up a flag.
        by_flag = parser._option_string_actions  # noqa: SLF001
        actions = [by_flag[flag] for flag in self.const.flags.split()]
        required = [f"{each.option_strings[0]} {each.metavar}" for each in actions if each.required]
        positional = parser._get_positional_actions()  # noqa: SLF001
        required += [str(each.metavar) for each in positional]
        formatter = argparse.HelpFormatter(parser.prog, max_help_position=26)
        formatter.add_usage(" ".join([parser.prog, *required, "[flags]"]), [], [])
        formatter.add_text(parser.description)
        formatter.start_section("main flags")
        formatter.add_arguments(actions)
        formatter.end_section()
        print(formatter.format_help())
        print("examples:")
        for arguments in self.const.examples:
            print(f"  {parser.prog} {arguments}")
        print(f"\n`{parser.prog} --help-all` shows all flags, in groups.")
        parser.exit()
