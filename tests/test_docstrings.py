"""`help()` is enough to call anything public."""

import inspect
import re

import pytest

import capsnet_core
import mindrec

# The reference says that these serve mindrec's own modules.
INTERNAL = {"engine", "note", "fit_coded", "limitation"}


def public_objects():
    """Return each exported function and class, and each public member of such a class, by name."""
    found = {}
    for package in (mindrec, capsnet_core):
        for name in package.__all__:
            value = getattr(package, name)
            found[name] = value
            for base in getattr(value, "__mro__", []):
                if not base.__module__.startswith(package.__name__):
                    continue
                for member, raw in vars(base).items():
                    is_code = isinstance(raw, property | classmethod | staticmethod)
                    is_public = not member.startswith("_") and member not in INTERNAL
                    if is_public and (is_code or inspect.isfunction(raw)):
                        found[f"{name}.{member}"] = getattr(value, member)
    return found


def described_names(docstring, headings):
    """Return the names that have an entry, with some text, under these Google-style headings."""
    sections = re.findall(rf"^(?:{headings}):\n((?: {{4}}.*\n|\n)*)", docstring + "\n", re.M)
    return set(re.findall(r"^ {4}\**(\w+):\s+\S", "".join(sections), re.M))


def faults(value):
    """Return what is missing from an object's docstring, or is out of date in it."""
    is_class = inspect.isclass(value)
    docstring = inspect.cleandoc(value.__doc__ or "") if is_class else inspect.getdoc(value) or ""
    summary = docstring.partition("\n\n")[0]
    found = [] if summary.endswith(".") else ["no opening sentence"]
    if isinstance(value, property) or (is_class and issubclass(value, Exception)):
        return found
    signature = inspect.signature(value)
    parameters = {name for name in signature.parameters if not name.startswith("_")} - {"self"}
    described = described_names(docstring, "Args|Attributes" if is_class else "Args")
    found += [f"{name} is not described" for name in sorted(parameters - described)]
    stale = described_names(docstring, "Args") - parameters
    found += [f"{name} is not an argument" for name in sorted(stale)]
    has_result = not is_class and signature.return_annotation not in (None, "None")
    if has_result and "\nReturns:\n" not in docstring and not summary.startswith("Return"):
        found.append("the result is not described")
    return found


PUBLIC = public_objects()


@pytest.mark.parametrize("name", PUBLIC)
def test_it_is_documented(name):
    assert faults(PUBLIC[name]) == []


def test_methods_of_every_kind_are_found():
    assert {"Recommender.load", "Recommender.config", "EASE.fit", "squash"} <= set(PUBLIC)


def test_faults_are_noticed():
    def scale(values, factor) -> list:
        """Scales values by a factor

        Args:
            values: Numbers.
            by: A name that is out of date.
        """

    assert faults(scale) == [
        "no opening sentence",
        "factor is not described",
        "by is not an argument",
        "the result is not described",
    ]
