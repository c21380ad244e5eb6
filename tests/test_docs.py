import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

import pytest

from mindrec import Config

ROOT = Path(__file__).parents[1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.skipif(not shutil.which("curl"), reason="the page's examples use curl")
def test_the_examples_of_the_deploying_page(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "localhost")
    page = (ROOT / "docs/deploying.md").read_text().replace("8000", str(free_port()))
    blocks, names = re.findall(r"```(sh|python)\n(.*?)```", page, re.S), {}
    assert len(blocks) == page.count("```") // 2
    with ExitStack() as running:
        for language, code in blocks:
            if language == "python":
                exec(code, names)
                continue
            for program, *arguments in map(shlex.split, code.splitlines()):
                if arguments[-1] == "&":
                    command = [sys.executable, "-m", program, *arguments[:-1]]
                    server = running.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
                    running.callback(server.kill)
                    assert any("serving on" in line for line in server.stderr)
                elif program == "curl":
                    assert b'"item_id"' in subprocess.check_output([program, *arguments])
                else:
                    status, _, err = cli(*arguments)
                    assert status == 0, err


def test_the_reference_lists_every_setting():
    page = (ROOT / "docs/reference.md").read_text()
    assert [field.name for field in fields(Config) if f"`{field.name}`" not in page] == []


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
            assert (page.parent / name).exists(), (page, name)
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / name).read_text().lower(), (page, anchor)
