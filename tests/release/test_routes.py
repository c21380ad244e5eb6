"""The routes of each release, with every field that they took and gave."""

import json
import shutil
from pathlib import Path

import pytest

import mindrec
from tests.release.record import FIXTURES, serving

OPTIONS = {
    "k": 2,
    "exclude_seen": False,
    "candidates": [1, 2, 3, "unheard of"],
    "exclude": [3],
    "diversity": 0.5,
    "diversify_by": "topic",
    "on_unknown": "warn",
}
LISTED = ["item_id", "score", "rank", "interest"]
# The wording of messages may change, and each list has an id of its own.
VARYING = {"detail", "label", "reason", "list_id"}
METRICS = [
    "mindrec_requests_total",
    "mindrec_request_seconds",
    "mindrec_reloads_total",
    "mindrec_events_total",
    "mindrec_unlearned_events",
    "mindrec_model_age_seconds",
]


@pytest.fixture
def client(saved):
    with serving(saved) as client:
        yield client


@pytest.mark.parametrize("who", [{"user": 1}, {"history": [5, "6"]}])
def test_recommend_and_explain(client, who):
    listed = client.post("/recommend", json=who | OPTIONS).json()
    explained = client.post("/explain", json=who | OPTIONS | {"clicks": 2}).json()
    assert listed["unknown"] == explained["unknown"] == ["unheard of"]
    assert [list(item) for item in listed["items"]] == [LISTED] * 2
    assert [list(item) for item in explained["items"]] == [[*LISTED, "clicks"]] * 2
    assert [list(click) for click in explained["items"][0]["clicks"]] == [
        ["item_id", "age", "weight"]
    ] * 2


def test_the_other_routes(client):
    assert list(client.post("/similar", json={"item": 1, "k": 1}).json()["items"][0]) == LISTED[:3]
    assert {"status", "model", "reload_failed"} <= set(client.get("/health").json())
    assert list(client.post("/recommend", json={}).json()) == ["detail"]
    assert [client.get(route).status_code for route in ("/docs", "/openapi.json")] == [200, 200]
    metrics = client.get("/metrics").text
    for name in METRICS:
        assert name in metrics


def assert_holds(answer, recorded, place):
    """Assert that an answer has all that was recorded. It may have gained fields."""
    if isinstance(recorded, dict):
        assert recorded.keys() <= answer.keys(), place
        for key in recorded.keys() - VARYING:
            assert_holds(answer[key], recorded[key], f"{place}.{key}")
    elif isinstance(recorded, list):
        assert len(answer) == len(recorded), place
        for row, entry in enumerate(recorded):
            assert_holds(answer[row], entry, f"{place}[{row}]")
    elif isinstance(recorded, float):
        assert answer == pytest.approx(recorded, abs=1e-3), place
    else:
        assert answer == recorded, place


@pytest.mark.parametrize(
    ("release", "shop"), [("second", "format-2-shop"), ("third", "format-3-shop")]
)
def test_a_releases_calls_get_the_recorded_answers(release, shop, tmp_path):
    calls = json.loads((Path(__file__).parent / release / "routes.json").read_text())
    assert len({call["route"] for call in calls}) == 11
    with serving(shutil.copytree(FIXTURES / shop / "model", tmp_path / "model")) as client:
        for call in calls:
            response = client.post(call["route"], json=call["body"])
            place = f"{call['route']} {call['body']}"
            assert response.status_code == call["status"], (place, response.text)
            assert_holds(response.json(), call["answer"], place)


def test_health_tells_the_librarys_version_from_the_models(client):
    health = client.get("/health").json()
    assert (health["library_version"], health["version"]) == (mindrec.__version__, 1)


@pytest.mark.parametrize(("k", "when"), [(3, "shown"), (2, "live")])
def test_candidates_that_are_all_listed_are_ordered_as_shown(tmp_path, k, when):
    folder = shutil.copytree(FIXTURES / "format-3-shop/model", tmp_path / "model")
    body = {"user": 1, "candidates": [15, 17, 18], "k": k, "exclude_seen": False}
    with serving(folder) as client:
        by_default, named, now = (
            client.post("/recommend", json=body | more).json()["items"]
            for more in ({}, {"when": when}, {"when": "now"})
        )
    assert by_default == named != now
