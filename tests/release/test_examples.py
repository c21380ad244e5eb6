"""The examples in each release's docs keep running. Never edit the recorded pages.

From the third release on, most are run by the tests of today's pages: see `folders_to_run`.
"""

from pathlib import Path

import pandas as pd
import pytest

import mindrec
from tests.nn.test_own_extractor import unregister_all
from tests.release.pages import shorten_training, upgraded, write_shop_files

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    """These tests are about the calls, and not about accuracy."""
    shorten_training(monkeypatch)


@pytest.fixture
def click_files(tmp_path):
    """Write the files that the README and the pages on reading files name."""
    data = mindrec.demo_data(users=200, items_per_topic=20)
    events = data.events.groupby("user_id").head(8)
    events.to_csv(tmp_path / "clicks.csv", index=False)
    events.assign(is_click=events.index % 3 > 0).to_csv(tmp_path / "feed.csv", index=False)
    data.items.to_csv(tmp_path / "catalogue.csv", index=False)
    orders = events.set_axis(["CustomerID", "StockCode", "InvoiceDate"], axis=1)
    orders = orders.assign(CustomerID=orders["CustomerID"] + 17_800, Quantity=1)
    for folder in ("online-retail", "orders"):
        (tmp_path / folder).mkdir()
        orders.to_csv(tmp_path / folder / "day.csv")


def upgraded_copy(page, folder):
    """Return the path of a recorded page with the changelog's upgrade steps applied."""
    path = folder / Path(page).name
    path.write_text(upgraded((HERE / page).read_text()))
    return path


def test_the_examples_of_the_first_release(run_page, click_files, tmp_path):
    assert run_page(upgraded_copy("first/examples.md", tmp_path)) == 12


def test_the_second_releases_first_steps(run_page, click_files):
    assert run_page(HERE / "second/getting-started.md") == 7


def test_the_second_releases_deploying_page(run_page, tmp_path):
    assert run_page(upgraded_copy("second/deploying.md", tmp_path)) == 8


def test_the_second_releases_evaluating_page(run_page):
    assert run_page(HERE / "second/evaluating.md") == 6


def test_the_second_releases_shop(run_page, grocer, tmp_path):
    write_shop_files(grocer, tmp_path)
    assert run_page(HERE / "second/running-a-shop.md") == 10
    assert len(pd.read_parquet(tmp_path / "next.parquet")) == 60 * 6


def test_the_third_releases_first_steps(run_page, click_files):
    try:
        assert run_page(HERE / "third/getting-started.md") == 5
    finally:
        unregister_all()
