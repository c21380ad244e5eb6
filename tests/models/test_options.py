"""An option is declared once. These tests fail if an interface or the manual lacks one."""

import argparse
import inspect

import pytest

from mindrec import Popular, Recommender
from mindrec.cli import COMMANDS
from mindrec.models import recommender
from mindrec.models.baselines import models as baselines
from mindrec.models.request import OPTIONS, options_of

# Each question, with its command and its route.
QUESTIONS = {
    "recommend": ("recommend", "/recommend"),
    "explain": ("explain", "/explain"),
    "why_not": ("why-not", "/why-not"),
    "shelves": ("shelves", "/shelves"),
    "page": ("page", "/page"),
    "score": ("score", "/score"),
    "similar_items": ("similar", "/similar"),
    "audience": ("audience", "/audience"),
    "user_vectors": ("vectors", "/vectors/user"),
}
FLAGS = {"k": "-k", "users": "--user", "visitors": "--visitor", "exclude_seen": "--repeats"}


def flag_of(name):
    return FLAGS.get(name, "--" + name.replace("_", "-"))


@pytest.mark.parametrize("question", QUESTIONS)
def test_each_option_has_its_flag(question):
    parser = argparse.ArgumentParser()
    add_arguments, _ = COMMANDS[QUESTIONS[question][0]]
    add_arguments(parser)
    flags = {flag_of(name) for name in options_of(getattr(Recommender, question))}
    assert flags - set(parser._option_string_actions) == set()


def test_each_option_belongs_to_a_question():
    taken = {name for each in QUESTIONS for name in options_of(getattr(Recommender, each))}
    assert taken == set(OPTIONS)


@pytest.mark.parametrize(
    ("model", "question"),
    [(Popular(), "recommend"), *((Recommender(), each) for each in [*QUESTIONS, "interests"])],
)
def test_a_question_passes_on_and_documents_each_of_its_options(model, question, monkeypatch):
    class BuiltError(Exception):
        pass

    def request(**values):
        raise BuiltError(values)

    monkeypatch.setattr(recommender, "Request", request)
    monkeypatch.setattr(baselines, "Request", request)
    monkeypatch.setattr(model, "_engine", object())
    method = getattr(model, question)
    given = {name: object() for name in inspect.signature(method).parameters}
    if "reasons" in given:
        given["reasons"] = True
    if "placement" in given:
        given["placement"] = None  # any other arrives together with the options that were left out
    with pytest.raises(BuiltError) as built:
        method(**given)
    asked_about = {"items", "pairs", "placements"}
    assert built.value.args[0] == {name: given[name] for name in set(given) - asked_about}
    assert [name for name in given if f"\n    {name}: " not in method.__doc__] == []
