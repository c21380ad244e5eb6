"""The docs' examples run, their links lead somewhere, and their tables are complete."""

import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mindrec
from mindrec.cli import COMMANDS
from mindrec.models.request import OPTIONS
from tests.models.test_options import flag_of
from tests.release.pages import (
    DOCS,
    SHARING_A_MODEL,
    blocks_of,
    examples_of,
    folders_to_run,
    shorten_training,
    write_shop_files,
)

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_text(run_page, tmp_path, monkeypatch):
    """Run the examples in Markdown text, with short training. Returns how many ran."""
    shorten_training(monkeypatch)

    def run(text):
        (tmp_path / "page.md").write_text(text)
        return run_page(tmp_path / "page.md")

    return run


@pytest.fixture
def run_docs(run_text, folder):
    """Run the examples of one name in RUNNABLE. Returns how many ran."""
    return lambda name: run_text(examples_of(folder, name))


@pytest.mark.parametrize("folder", folders_to_run(*SHARING_A_MODEL))
def test_the_examples_that_share_the_demo_model(run_docs, run_text, folder):
    for name in SHARING_A_MODEL:
        assert run_docs(name) > 0, name
    if folder == DOCS:
        _install, train, serve, _python = blocks_of((ROOT / "README.md").read_text())
        assert train in examples_of(DOCS, "asking")  # so its model is the one trained above
        assert run_text(serve) == 1


@pytest.mark.parametrize("name", ["README.md", "docs/your-own-data.md"])
def test_the_first_steps_in_python_are_those_that_a_release_runs(name):
    """tests/release runs them, on files that it writes."""
    pages = (ROOT / "tests/release").glob("*/getting-started.md")
    recorded = [block for page in pages for block in blocks_of(page.read_text())]
    blocks = blocks_of((ROOT / name).read_text())
    python = [block for block in blocks if block.startswith("```python")]
    assert python
    assert [block for block in python if block not in recorded] == []


@pytest.mark.parametrize("folder", folders_to_run("events"))
def test_the_examples_of_events_and_time(run_docs):
    assert run_docs("events") > 0


def test_the_examples_of_placements(run_text, model, tmp_path):
    model.save(tmp_path / "runs/demo")
    assert run_text((DOCS / "placements.md").read_text().replace("196", "96")) == 8


def test_the_examples_of_the_console(run_text, model, tmp_path):
    model.save(tmp_path / "runs/demo")
    assert run_text((DOCS / "console.md").read_text()) == 2


def test_the_examples_of_visitors(run_text):
    assert run_text((DOCS / "visitors.md").read_text()) == 5


def test_the_examples_of_retention(run_text):
    assert run_text((DOCS / "retention.md").read_text()) == 4


@pytest.mark.parametrize("folder", folders_to_run("running-a-shop"))
def test_the_examples_of_running_a_shop(run_docs, grocer, tmp_path):
    stock = write_shop_files(grocer, tmp_path)
    assert run_docs("running-a-shop") == 10
    first, second = (
        pd.read_parquet(tmp_path / name)[["user_id", "item_id"]]
        for name in ("mailed.parquet", "next.parquet")
    )
    assert set(first["item_id"]) <= set(stock.query("stock > 0")["StockCode"])
    assert len(second) == 60 * 6
    assert first.merge(second).empty

    model = mindrec.Recommender.load(tmp_path / "runs/shop")
    without_the_rule = model.recommend(
        first["user_id"].unique(), k=6, when="later", exclude_seen=False, where="stock>0"
    )
    assert "POST" in set(without_the_rule["item_id"])
    assert "POST" not in {*first["item_id"], *second["item_id"]}


def write_feed_files(folder):
    """Write ten days of a feed with an article every two hours, which is read for about a day."""
    rng = np.random.default_rng(0)
    end = 1_684_713_600
    published = end - 7200 * np.arange(120, 0, -1)
    articles = pd.DataFrame({"item_id": np.arange(120), "published": published})
    articles["section"] = rng.choice(["sport", "weather", "politics"], 120)
    articles["title"] = articles["section"] + " story " + articles["item_id"].astype(str)
    articles.to_csv(folder / "articles.csv", index=False)

    items = rng.integers(120, size=3000)
    times = published[items] + rng.exponential(20_000, 3000).astype(int)
    reads = pd.DataFrame({"user_id": rng.integers(80, size=3000), "item_id": items})
    reads = reads.assign(timestamp=times)[times < end - 600].sort_values("timestamp")
    is_today = reads["timestamp"] >= end - 86_400
    reads[~is_today].to_csv(folder / "reads.csv", index=False)
    reads[is_today].to_csv(folder / "today.csv", index=False)


@pytest.mark.parametrize("folder", folders_to_run("running-a-feed"))
def test_the_examples_of_running_a_feed(run_docs, tmp_path):
    write_feed_files(tmp_path)
    assert run_docs("running-a-feed") > 0
    model = mindrec.Recommender.load(tmp_path / "runs/feed")
    assert len(mindrec.versions(tmp_path / "runs/feed")) == 2
    # The article that only the server was told of has been learned.
    assert len(model.recommend([12], when="later", candidates=[9001])) == 1


def test_the_section_on_extractors_shows_the_tested_example():
    example = (ROOT / "tests/nn/own_extractor.py").read_text()
    assert f"```python\n{example}```" in (DOCS / "model.md").read_text()


def test_each_option_has_a_row_with_its_flag():
    section = (DOCS / "asking.md").read_text().split("\n## Options\n")[1].split("\n## ")[0]
    flags = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", section, re.MULTILINE))
    assert set(flags) == set(OPTIONS)
    assert [name for name in OPTIONS if not re.search(f"`{flag_of(name)}[` ]", flags[name])] == []


def test_the_reference_lists_every_public_name_command_and_setting():
    page = (DOCS / "reference.md").read_text().replace("`mindrec ", "`")
    names = [*mindrec.__all__, *COMMANDS, *(field.name for field in fields(mindrec.Config))]
    assert [name for name in names if f"`{name}`" not in page] == []


def anchors_of(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.glob("*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            assert not anchor or anchor in anchors_of(target), (page.name, name, anchor)


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_pages_that_the_code_names_exist():
    folders = ["mindrec", "capsnet_core", "pipelines", "tests"]
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.\w+", path.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_changelog_starts_with_this_release():
    releases = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert releases[0] == mindrec.__version__
