"""The names, arguments and flags that each release's user docs show are still there.

A release's `names.json` lists them. An argument is written `name`, or `name=default`.
"""

import inspect
import json
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

from capsnet_core.mnist.__main__ import main as mnist_main

RELEASES = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("*/names.json"))
}
# The defaults that an upgrade step in the changelog has changed.
UPGRADED = {"on_worse='warn'": "on_worse='raise'"}


def arguments_of(function):
    """Return a function's arguments, each both as `name` and as `name=default`."""
    parameters = inspect.signature(function).parameters
    return {*parameters, *(f"{name}={each.default!r}" for name, each in parameters.items())}


def test_the_releases_are_found():
    assert {"first", "second", "third"} <= set(RELEASES)


@pytest.mark.parametrize("release", RELEASES)
def test_documented_names_take_their_documented_arguments(release):
    gone = []
    for name, arguments in RELEASES[release]["python"].items():
        value = resolve_name(name.replace(".", ":", 1))
        arguments = [UPGRADED.get(each, each) for each in arguments]
        gone += [f"{name}({each})" for each in arguments if each not in arguments_of(value)]
    assert gone == []


@pytest.mark.parametrize("release", RELEASES)
def test_commands_take_their_documented_flags(release, cli):
    gone = []
    for command, flags in RELEASES[release]["flags"].items():
        if command == "mnist":
            _, text, _ = cli("--help", entry=mnist_main)
        else:
            _, text, _ = cli(command, "--help-all")
        usage = text.partition("\n\n")[0]
        taken = re.findall(r"--?[\w-]+", usage)
        gone += [f"{command} {flag}" for flag in flags if flag not in taken]
    assert gone == []
