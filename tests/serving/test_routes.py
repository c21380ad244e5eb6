"""Each route gives what the library gives, within the server's limits."""

import asyncio
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pandas as pd
import pytest

from mindrec import ConfigError, Recommender
from mindrec.models.request import options_of
from mindrec.serving import app, gate, scheduling, service, workload
from mindrec.storage.folder import changing
from mindrec.storage.saving import forget_users

OPTIONS = [
    {"when": "now"},
    {"context": [30, 31]},
    {"where": ["stock>0", "topic!=jazz"]},
    {"boost": {"topic=chess": 50.0}},
    {"value": "stock", "exclude_seen": "2d"},
    {"candidates": list(range(40, 90)), "exclude": list(range(50, 80))},
]


@pytest.fixture
def folder(shop, tmp_path):
    shop.save(tmp_path / "shop")
    return tmp_path / "shop"


@pytest.fixture
def client(open_server, folder):
    return open_server(folder, "--set-items")


@pytest.fixture
def ask(client):
    return client.ask


def ids(items):
    return [item["item_id"] for item in items]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
def test_every_option_reaches_every_list(ask, shop, options):
    expected = shop.recommend([1], **options)["item_id"].tolist()
    assert ids(ask("/recommend", user=1, **options)["items"]) == expected
    assert ids(ask("/explain", user=1, **options)["items"]) == expected
    assert ids(ask("/recommend/batch", users=[2, 1], **options)["lists"][1]["items"]) == expected
    shelves = {
        shelf["label"]: ids(shelf["items"])
        for shelf in ask("/shelves", user=1, **options)["shelves"]
    }
    assert shelves == shop.shelves([1], **options).groupby("label")["item_id"].agg(list).to_dict()


@pytest.mark.parametrize(
    ("route", "question", "lacks"),
    [
        ("/recommend", "recommend", {"users", "visitors"}),
        ("/recommend/batch", "recommend", {"history", "user_features"}),
        ("/explain", "explain", {"users", "visitors"}),
        ("/shelves", "shelves", {"users", "visitors"}),
        ("/similar", "similar_items", {"users", "visitors", "on_unknown"}),
        ("/score", "score", set()),
        ("/audience", "audience", {"on_unknown"}),
        ("/vectors/items", "item_vectors", set()),
        ("/vectors/user", "user_vectors", {"users", "visitors"}),
    ],
)
def test_each_option_has_its_field_and_default(route, question, lacks):
    options = options_of(getattr(Recommender, question))
    fields = app.QUESTIONS[route].body.model_fields
    assert options.keys() - fields.keys() == lacks
    for name in options.keys() - lacks - {"users"}:
        assert fields[name].default == options[name].default


def test_a_profile_replaces_the_stored_one(ask, shop):
    listed = ask("/recommend", user=1, when="now", user_features={"plan": "paid"})["items"]
    expected = shop.recommend(
        [1], when="now", user_features=pd.DataFrame({"user_id": [1], "plan": "paid"})
    )
    assert [item["score"] for item in listed] == pytest.approx(expected["score"].tolist(), abs=1e-5)


def test_attributes_come_with_every_list(ask):
    asked = {"candidates": [20], "attributes": ["title", "stock", "launch"]}
    items = [ask(route, history=[1], **asked)["items"][0] for route in ("/recommend", "/explain")]
    items += [
        ask("/shelves", history=[1], **asked)["shelves"][0]["items"][0],
        ask("/similar", item=1, **asked)["items"][0],
    ]
    shown = {(item["title"], item["stock"], item["launch"]) for item in items}
    assert shown == {("Astronomy 20", 2, "2024-05-01T00:00:00")}


def test_an_unknown_user_gets_popular_items(ask):
    listed = ask("/recommend", history=["nothing"], k=1)
    assert listed["items"][0]["interest"] is None
    assert listed["unknown"] == ["nothing"]
    assert ask("/explain", user="nobody")["items"][0]["clicks"] == []
    assert ask("/shelves", user="nobody")["shelves"][0]["label_item_id"] is None


@pytest.mark.parametrize("route", ["/recommend", "/explain", "/shelves"])
def test_no_eligible_item_is_an_empty_answer(ask, route):
    answer = ask(route, user=1, where="stock>99", attributes=["title"])
    assert answer["shelves" if route == "/shelves" else "items"] == []


def test_explanations_have_their_clicks_and_reasons(ask, shop):
    items = ask("/explain", user=1, k=3, reasons=True)["items"]
    by_rank = shop.explain([1], k=3, reasons=True).groupby("rank")
    clicks = by_rank["clicked_item_id"].agg(list).tolist()
    assert [ids(item["clicks"]) for item in items] == clicks
    assert [item["reason"] for item in items] == by_rank["reason"].first().tolist()


def test_a_batch_takes_a_list_for_each_user(ask):
    answer = ask(
        "/recommend/batch",
        users=[1, 2, 3, 999],
        candidates={"1": [5, 6], "2": [7], "999": [8]},
        exclude={"1": [5]},
        context={"999": [9]},
        exclude_seen=False,
    )
    assert {each["user_id"]: ids(each["items"]) for each in answer["lists"]} == {
        1: [6],
        2: [7],
        3: [],
        999: [8],
    }
    assert answer["unknown"] == [999]


def test_similar_items_obey_the_rules(ask, shop):
    expected = shop.similar_items([1], where="stock=0")["item_id"].tolist()
    assert ids(ask("/similar", item=1, where="stock=0")["items"]) == expected


def test_scores_keep_the_order_given(ask, shop):
    answer = ask("/score", user=1, items=[9, 9999, 4], boost={"stock=0": 2.0})
    expected = shop.score(pd.DataFrame({"user_id": 1, "item_id": [9, 4]}), boost={"stock=0": 2.0})
    known = pd.DataFrame(answer["items"][::2])
    pd.testing.assert_frame_equal(
        known, expected.drop(columns="user_id"), check_dtype=False, atol=1e-5
    )
    assert answer["items"][1]["score"] is None
    assert answer["unknown"] == [9999]


def test_vectors(ask, shop):
    assert (
        ask("/vectors/items", items=[3])["items"][0]["vector"]
        == shop.item_vectors([3])["vector"][0].tolist()
    )
    interests = ask("/vectors/user", user=1)["interests"]
    assert interests[0]["vector"] == pytest.approx(
        shop.user_vectors([1])["vector"][0].tolist(), abs=1e-5
    )


def test_an_audience_is_for_models_of_bounded_size(ask, client, shop, monkeypatch):
    users = [member["user_id"] for member in ask("/audience", item=3, k=5)["users"]]
    assert users == shop.audience([3], k=5)["user_id"].tolist()
    monkeypatch.setattr(workload, "MAX_AUDIENCE_USERS", 100)
    assert "mindrec audience" in client.post("/audience", json={"item": 3}).json()["detail"]


def test_an_audience_says_that_its_item_is_withdrawn(ask):
    ask("/items", items=[{"item_id": 3, "available": False}])
    assert ask("/audience", item=3) == {"users": [], "withdrawn": True}


def test_attributes_that_are_set_count_at_once_and_are_saved(ask, folder):
    ask(
        "/items",
        items=[
            {"item_id": 1, "available": False},
            {"item_id": 2, "stock": 77},
            {"item_id": 4, "sale": True},
        ],
    )
    listed = ask("/recommend", history=[], candidates=[1, 2, 4], attributes=["stock"])["items"]
    assert {item["item_id"]: item["stock"] for item in listed} == {2: 77, 4: 1}
    assert Recommender.load(folder).recommend(history=[], where="sale=true")[
        "item_id"
    ].tolist() == [4]


def test_setting_items_neither_waits_for_an_update_nor_rewrites_the_model(client, folder):
    manifest = (folder / "model.json").read_bytes()
    with changing(folder):
        client.ask("/items", items=[{"item_id": 1, "stock": 55}])
    assert client.listed(history=[], where="stock=55") == [1]
    assert (folder / "model.json").read_bytes() == manifest


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"stock": 1}, "item_id"),
        ({"item_id": 2, "stock": "many"}, "many"),
        ({"item_id": 2, "available": "perhaps"}, "true or false"),
        ({"item_id": 2, "stock": {"shop": 1}}, "stock"),
    ],
)
def test_one_faulty_item_refuses_the_request(client, fault, cause):
    response = client.post("/items", json={"items": [{"item_id": 1, "stock": 55}, fault]})
    assert response.status_code == 422
    assert cause in response.json()["detail"]
    client.catch_up()
    assert client.listed(history=[], where="stock=55") == []


def test_a_later_page_continues_the_ranks(ask):
    whole = ask("/recommend", user=1, k=6)["items"]
    page = ask("/recommend", user=1, k=3, offset=3)["items"]
    assert ids(page) == ids(whole[3:])
    assert [item["rank"] for item in page] == [4, 5, 6]


def test_long_ids_go_in_and_come_out_whole(fit_small, small, open_server, tmp_path):
    big = 2**63 - 1000
    events = small.events.assign(
        user_id=small.events["user_id"] + big, item_id=-small.events["item_id"] - big
    )
    no_features = {"item_features": None, "user_features": None}
    fit_small(events, epochs=1, options=no_features).save(tmp_path)
    client = open_server(tmp_path, "--set-items")
    first, second = client.listed(user=big + 1, k=2)
    client.ask("/items", items=[{"item_id": first, "available": False, "author": big}])
    client.ask("/items", items=[{"item_id": str(second), "author": big + 1}])

    asked = {"user": str(big + 1), "k": 1, "string_ids": True}
    item = client.ask("/explain", **asked, attributes=["author"])["items"][0]
    assert (item["item_id"], item["author"]) == (str(second), big + 1)
    answers = [
        item,
        client.ask("/shelves", **asked),
        client.ask("/recommend/batch", users=[big + 1, big + 999], string_ids=True),
        client.ask("/audience", item=second, k=1, string_ids=True),
    ]
    del item["author"]
    assert answers[2]["unknown"] == [str(big + 999)]
    assert re.findall(r'[^"\d.-]-?\d{19}', json.dumps(answers)) == []


def test_defaults_apply_to_every_list_and_their_rules_cannot_be_lifted(open_server, folder, shop):
    rules = {"where": ["stock>0"], "exclude": [1, 2], "boost": {"topic=chess": 50.0}}
    client = open_server(folder, "--defaults", json.dumps(rules | {"k": 4}))

    def expected(**options):
        return shop.recommend([1], **rules | options)["item_id"].tolist()

    assert client.listed(user=1) == expected(k=4)
    assert client.listed(user=1, k=7, where=None, boost=None) == expected(k=7)
    assert client.listed(user=1, where="stock<2", boost={"topic=jazz": 9.0}) == expected(
        k=4, where="stock=1", boost={"topic=chess": 50.0, "topic=jazz": 9.0}
    )
    few = {"candidates": [1, 2, 3, 4, 5], "exclude_seen": False}
    assert client.listed(user=1, exclude=[4], **few) == [5]
    lists = client.ask("/recommend/batch", users=[1, 2], exclude={"1": [4]}, **few)["lists"]
    assert [set(ids(each["items"])) for each in lists] == [{5}, {4, 5}]
    assert ids(client.ask("/similar", item=9, candidates=[1, 3, 4])["items"]) == [4]
    assert len(client.ask("/audience", item=4)["users"]) > 4


@pytest.mark.parametrize(
    ("defaults", "cause"),
    [("{where", "JSON"), ('{"user": 1}', "user"), ('{"where": "stok>0"}', "did you mean 'stock'")],
)
def test_faulty_defaults_stop_the_server_from_starting(open_server, folder, defaults, cause):
    with pytest.raises(ConfigError, match=cause):
        open_server(folder, "--defaults", defaults)


def test_routes_that_write_are_off_unless_asked_for(open_server, folder):
    before = sorted(folder.iterdir())
    client = open_server(folder)
    events = client.post("/events", json={"events": [{"user": 1, "item": 1}]})
    items = client.post("/items", json={"items": [{"item_id": 1, "stock": 0}]})
    assert "--events" in events.json()["detail"]
    assert "--set-items" in items.json()["detail"]
    client.catch_up()
    assert sorted(folder.iterdir()) == before


def test_too_much_work_is_refused(client):
    response = client.post("/recommend/batch", json={"users": list(range(1000)), "k": 1000})
    assert response.status_code == 422
    assert "fewer users" in response.json()["detail"]


@pytest.mark.parametrize(
    "heavy",
    [
        {"user": 1, "k": 1000},
        {"history": [1] * 10_000},
        {"user": 1, "candidates": [1] * 20_000},
        {"user": 1, "k": 300},
    ],
    ids=["k", "history", "candidates", "clicks"],
)
def test_heavy_requests_wait_apart_and_are_refused_past_capacity(
    open_server, folder, monkeypatch, heavy
):
    started = threading.Event()
    release = threading.Event()

    def held(snapshot, body):
        if body.clicks == 4:
            started.set()
            release.wait(60)
        return {"items": []}

    monkeypatch.setattr(service, "MAX_HEAVY", 1)
    monkeypatch.setitem(app.QUESTIONS, "/explain", app.QUESTIONS["/explain"]._replace(answer=held))
    client = open_server(folder)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(client.post, "/explain", json=heavy | {"clicks": 4})
        try:
            assert started.wait(60)
            refused = client.post("/explain", json=heavy)
            others = [
                client.post(route, json={"user": 1}).status_code
                for route in ("/recommend", "/explain")
            ]
            assert not first.done()
        finally:
            release.set()
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert others == [200, 200]
    assert client.post("/explain", json=heavy).status_code == 200


def test_a_long_stored_history_is_not_ranked_on_the_event_loop(client, monkeypatch):
    expected = client.listed(user=1)
    monkeypatch.setattr(client.app.state.service._ordinary, "_capacity", 0)
    assert client.listed(user=1) == expected
    monkeypatch.setattr(workload, "MAX_BATCHED_WORK", 10 + workload.SEARCH_OVERHEAD)
    assert client.post("/recommend", json={"user": 1}).status_code == 503


def test_a_batch_stays_open_while_requests_arrive_and_until_it_is_full(monkeypatch):
    monkeypatch.setattr(scheduling, "MAX_BATCH", 4)
    batcher = scheduling.Batcher(lambda _, inputs: [inputs] * len(inputs))

    async def arrive(number, turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        return await batcher.submit("key", number)

    async def batches():
        return await asyncio.gather(*map(arrive, range(7), [0, 1, 2, 3, 4, 5, 50]))

    assert asyncio.run(batches()) == [[0, 1, 2, 3]] * 4 + [[4, 5]] * 2 + [[6]]


def test_a_full_server_refuses_work_and_stays_healthy(client, monkeypatch):
    monkeypatch.setattr(gate, "MAX_IN_FLIGHT", 0)
    assert client.post("/recommend", json={"user": 1}).status_code == 503
    assert client.get("/health").status_code == 200
    assert client.head("/health").status_code == 200


def test_the_schema_declares_the_key_and_the_real_error_body(open_server, folder):
    schema = open_server(folder, api_key="sesame").get("/openapi.json").json()
    operation = schema["paths"]["/recommend"]["post"]
    assert schema["components"]["securitySchemes"]["key"]["name"] == "X-API-Key"
    assert operation["security"] == [{"key": []}, {"bearer": []}]
    assert "security" not in schema["paths"]["/health"]["get"]
    assert operation["responses"]["422"]["content"]["application/json"]["schema"]["$ref"].endswith(
        "/Error"
    )


def test_the_metrics(open_server, shop, tmp_path):
    with patch("time.time", return_value=time.time() - 86_400):
        shop.save(tmp_path)
    client = open_server(tmp_path)
    forget_users(tmp_path, [1])  # which rewrites the version, but makes it no younger
    client.catch_up()
    client.post("/similar", json={"item": 1})
    metrics = client.get("/metrics").text
    assert 'mindrec_requests_total{route="/similar",status="200"} 1' in metrics
    assert 'mindrec_request_seconds_bucket{le="0.001",route="/similar"}' in metrics
    assert client.metric("mindrec_model_age_seconds") // 86_400 == 1


@pytest.mark.filterwarnings("error::mindrec.MindrecWarning")
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/recommend", {"user": 1}),
        ("/recommend", {"history": [1], "on_unknown": "raise"}),
        ("/recommend/batch", {"users": [1, 2]}),
        ("/similar", {"item": 1}),
    ],
)
def test_a_value_that_no_item_has_is_named_and_refuses_nothing(client, route, body):
    assert "unmatched" not in client.ask(route, **body, where="topic=jazz")
    named = client.ask(route, **body, where="topic=jaz")["unmatched"]
    assert named == [{"rule": "topic=jaz", "value": "jaz", "nearest": "jazz"}]
