import re
from dataclasses import fields
from pathlib import Path

from mindrec import Config

ROOT = Path(__file__).parents[1]


def test_the_examples_of_the_deploying_page(run_page):
    assert run_page(ROOT / "docs/deploying.md") > 5


def test_the_reference_lists_every_setting():
    page = (ROOT / "docs/reference.md").read_text()
    assert [field.name for field in fields(Config) if f"`{field.name}`" not in page] == []


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
            assert (page.parent / name).exists(), (page, name)
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / name).read_text().lower(), (page, anchor)
