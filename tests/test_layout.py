"""The layers themselves are import-linter's contracts, in pyproject.toml."""

import ast
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("installed", "options", "wanted", "removed"),
    [(None, [], "cpu", "gpu"), ("gpu", [], "gpu", "cpu"), ("gpu", ["FAISS=cpu"], "cpu", "gpu")],
)
def test_an_environment_keeps_its_faiss_wheel_until_told_to_switch(
    installed, options, wanted, removed, tmp_path
):
    (tmp_path / ".venv").mkdir()
    if installed:
        (tmp_path / f".venv/.ready-{installed}").touch()
    (tmp_path / "pyproject.toml").touch()
    command = [
        shutil.which("make"),
        "--dry-run",
        "--always-make",
        "-f",
        ROOT / "Makefile",
        "install",
        *options,
    ]
    # Without an environment, an outer make's variables stay out.
    plan = subprocess.check_output(command, cwd=tmp_path, env={}, text=True)
    assert re.search(
        rf"(?s)show --quiet faiss-{removed}.*uninstall.*ready-{removed}.*editable .\.\[{wanted},",
        plan,
    )


def test_help_imports_nothing_heavy(python):
    code = (
        "import sys, contextlib, mindrec.cli, capsnet_core.mnist.__main__\n"
        "with contextlib.suppress(SystemExit): mindrec.cli.main(['train', '--help'])\n"
        "heavy = {'faiss', 'matplotlib', 'fastapi', 'starlette', 'uvicorn', 'onnx'}\n"
        "heavy |= {'pydantic', 'pooch'}\n"
        "print(heavy & set(sys.modules))"
    )
    assert python(code).endswith("set()\n")


def test_inspect_imports_no_torch(python, small_csv):
    code = "import sys, mindrec.cli\nprint(mindrec.cli.main(sys.argv[1:]), 'torch' in sys.modules)"
    assert python(code, "inspect", small_csv).endswith("0 False\n")


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name
        for path in (ROOT / "mindrec").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
