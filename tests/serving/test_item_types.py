"""An attribute keeps its type by every route to the store, until someone changes it."""

import pandas as pd
import pyarrow as pa
import pytest

from mindrec import DataError, Recommender
from mindrec.data.cells import Cells, checked_cells
from mindrec.storage import facts
from mindrec.storage import store as stores
from mindrec.storage.database import Database, StoreError


def prices(*values, first=1):
    return pd.DataFrame({"item_id": range(first, first + len(values)), "price": values})


def stored_prices(folder, store=None):
    attributes = Recommender.load(folder, store=store).engine.rules.attributes
    return attributes.values("price", attributes.items.codes([1, 2, 3])).to_pylist()


def served_prices(client):
    items = client.ask("/recommend", history=[], candidates=[1, 2, 3], attributes=["price"])[
        "items"
    ]
    return [item["price"] for item in sorted(items, key=lambda item: item["item_id"])]


@pytest.fixture
def priced(saved, tmp_path):
    """A folder whose prices are in its snapshot, and not in its store."""
    Recommender.load(saved).set_items(prices(9.9, 5.0, 7.0)).save(tmp_path / "priced")
    return tmp_path / "priced"


def test_a_bad_cell_is_refused_over_http_and_errors_speak_of_the_request(open_server, priced):
    client = open_server(priced, "--set-items", "--defaults", '{"value": "price"}')
    items = [{"item_id": 1, "price": 1.5}, {"item_id": 2, "price": False}]
    for sent in (items, items[1:]):
        response = client.post("/items", json={"items": sent})
        assert response.status_code == 422
        assert "for item 2" in response.json()["detail"]
    assert served_prices(client) == [9.9, 5, 7]
    assert client.get("/health").json()["status"] == "ok"
    for rule in ("price>abc", "title>abc", "title>5", "title>2024-03-01", "price>1/2/2024"):
        detail = client.post("/recommend", json={"user": 1, "where": rule}).json()["detail"]
        assert detail.startswith(f"can't apply {rule}: ")
        assert "--" not in detail
    client.ask("/items", types={"price": "text"})
    assert served_prices(client) == ["9.9", "5", "7"]


def test_the_commands_refuse_a_bad_cell_before_they_train(cli, priced, small_csv, tmp_path):
    prices("1.5", "call us").to_csv(tmp_path / "items.csv", index=False)
    for command in (
        ["set-items", "--model", priced],
        ["update", "--model", priced],
        ["train", "--out", priced, "--data", small_csv],
    ):
        status, out, err = cli(*command, "--items", tmp_path / "items.csv")
        assert (status, "'call us' for item 2" in err, "epoch" in out + err) == (2, True, False)
    assert stored_prices(priced) == [9.9, 5, 7]


def test_of_two_writers_of_a_new_column_the_later_is_refused_whole(saved, monkeypatch):
    monkeypatch.setattr(stores, "CELLS_PER_COMMIT", 1)
    words = prices("1", "on request", "free", first=2)
    late = Recommender.load(saved).set_items(words)
    with facts.open_store(saved, write=True) as store:
        checked = checked_cells([words], store.attribute_types())
        facts.set_items(saved, [prices(9.9)])
        with pytest.raises(DataError, match="'on request' for item 3"):
            store.set_cells(checked)
    with pytest.raises(DataError, match="'on request' for item 3"):
        late.save(saved)
    assert stored_prices(saved) == [9.9, None, None]


@pytest.mark.parametrize(
    ("store_url", "route"), [("postgres", "command"), ("sqlite", "python")], indirect=["store_url"]
)
def test_a_new_type_mends_a_spoiled_store_and_its_running_server(
    open_server, cli, priced, store_url, tmp_path, route
):
    flags = ["--store", store_url] if store_url else []
    with facts.open_store(priced, store_url, write=True) as store:
        store.fill_cells([Cells("price", pa.array([2]), pa.array([False]))])
    client = open_server(priced, "--defaults", '{"value": "price"}', *flags)
    assert served_prices(client) == ["9.9", "false", "7"]

    retype = ["set-items", "--model", priced, "--types", "price=number", *flags]
    if route == "command":
        assert "false for item '2'" in cli(*retype)[2]
        prices(4, first=2).to_csv(tmp_path / "fix.csv", index=False)
        assert cli(*retype, "--items", tmp_path / "fix.csv")[0] == 0
    else:
        model = Recommender.load(priced, store=store_url)
        model.set_items(prices(4, first=2), types={"price": "number"}).save(priced)
    facts.set_items(priced, [prices(8, first=3)], store_url)
    client.catch_up()
    assert served_prices(client) == stored_prices(priced, store_url) == [9.9, 4, 8]
    with pytest.raises(DataError, match="holds numbers"):
        facts.set_items(priced, [prices(False)], store_url)


def test_health_shows_failing_writes_until_one_works(open_server, priced, monkeypatch):
    def health():
        client.app.state.service.live.store.retry_writing()
        client.catch_up()
        content = client.get("/health").json()
        return content["status"], content["write_failed"], content["store_failed"]

    def only_reading(database, *, write):
        if write:
            raise StoreError("database or disk is full")
        return transaction(database, write=False)

    client = open_server(priced, "--set-items")
    transaction = Database.transaction
    with monkeypatch.context() as full_disk:
        full_disk.setattr(Database, "transaction", only_reading)
        assert client.post("/items", json={"items": [{"item_id": 1, "price": 1}]}).is_server_error
        assert health() == ("degraded", True, False)
    assert health() == ("ok", False, False)


@pytest.mark.parametrize("place", ["snapshot", "store"])
def test_a_fraction_rounds_no_stored_whole_number(saved, tmp_path, place):
    large = prices(2**53 + 1, 5, 7)
    model = Recommender.load(saved)
    folder = tmp_path / "copy"
    (model.set_items(large) if place == "snapshot" else model).save(folder)
    if place == "store":
        facts.set_items(folder, [large])
    with pytest.raises(DataError, match=f"both fractions and {2**53 + 1} for item"):
        facts.set_items(folder, [prices(0.5, first=2)])
    assert stored_prices(folder) == [2**53 + 1, 5, 7]
