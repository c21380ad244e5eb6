import re

import pytest

ORDERS = """\
Order,Customer,Date,Time,Item #,SKU,Type,Note
1,ann,30.05.2027,09:15,1,'071,sale,
1,ann,30.05.2027,09:15,2,X2,sale,
2,guest,31.05.2027,10:00,1,X2,sale,
3,bob,31.05.2027,18:30,1,X2,refund,
4,bob,31.05.2027,18:40,1,X3,impression,
"""
PRODUCTS = "SKU,Description,Name,Price,published\n071,Deep,Bowl,2.5,01.06.2027\n,Flat,Plate,3,\n"


@pytest.fixture
def inspect(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "orders.csv").write_text(ORDERS)
    (tmp_path / "products.csv").write_text(PRODUCTS)

    def inspect(*words):
        status, out, error = cli("inspect", *words)
        return status, re.sub(" +", " ", out), error

    return inspect


def test_a_log_is_shown_with_its_catalogue(inspect):
    status, out, _ = inspect("orders.csv", "--items", "products.csv")
    assert status == 0
    for line in (
        "SKU the item --item-col",
        "Time the time of day",
        "not used: 'Order', 'Item #', 'Note'",
        "kinds that show no interest: refund (1)",
        "kinds that are impressions: impression (1)",
        "ids that stand for all guests: 'guest'",
        "rows left out: 1 (guest id 'guest'), 1 (shown, not clicked)",
        "ann 071 2027-05-30 09:15:00 sale",
        "Name the title",
        "071 Deep Bowl 2.5 2027-06-01",
        "it has 1 of the log's 2 items",
    ):
        assert line in out


def test_the_flags_that_it_names_change_the_reading(inspect):
    out = inspect("orders.csv", "--guests", "none", "--event-col", "none", "--time-col", "none")[1]
    assert "5 events, 3 users, 3 items" in out
    assert "no times" in out


def test_a_catalogue_is_recognised_and_a_refusal_shows_the_cells(inspect):
    status, out, error = inspect("products.csv")
    assert (status, "071 Deep Bowl 2.5 01.06.2027" in out) == (2, True)
    assert re.search("no user column.*'published'.*--day-first", error)
    status, out, _ = inspect("products.csv", "--month-first")
    assert (status, "2027-01-06" in out, "1 (no item id)" in out) == (0, True, True)
