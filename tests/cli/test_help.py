import re
import shlex

import pytest

from mindrec.cli import COMMANDS, main
from mindrec.cli.help import ESSENTIALS


def flags_in(text):
    return set(re.findall(r"^  (-[\w-]+)", text, re.MULTILINE))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_points_to_what_it_leaves_out(command, cli):
    status, short, _ = cli(command, "--help")
    whole = cli(command, "--help-all")[1]
    assert status == 0
    assert 0 < len(flags_in(short)) <= (12 if command in ESSENTIALS else 20)
    assert flags_in(short) <= flags_in(whole)
    assert "--help-all" in short


@pytest.mark.parametrize("command", ESSENTIALS)
def test_the_examples_are_valid_calls(command, monkeypatch):
    add_arguments, _ = COMMANDS[command]
    monkeypatch.setitem(COMMANDS, command, (add_arguments, lambda args: None))
    for example in ESSENTIALS[command].examples:
        assert main([command, *shlex.split(example)]) == 0
