"""Requests that are answered together get what each gets alone."""

import asyncio
import json

import pytest

from mindrec import DataError
from mindrec.serving import answering, schemas
from mindrec.serving.app import QUESTIONS

ROUTE = QUESTIONS["/recommend"]
EVENTS = [
    {"user": 1, "item": 7},
    {"user": 1, "item": 8},
    {"user": 500, "item": 9},  # new to the model
    {"visitor": "a", "item": 10},
    {"visitor": "b", "item": 11},
    {"visitor": "b", "user": 2, "item": 12},  # a login
    {"visitor": "c", "item": "not in the catalogue"},
]
PEOPLE = [
    *({"user": user} for user in (1, 2, 3, "1", "1.0", 500, 501)),
    *({"visitor": visitor} for visitor in ("a", "b", "c", "a", "new")),
    *({"user": user, "visitor": visitor} for user, visitor in [(1, "a"), (2, "b"), (3, "new")]),
    {"user": 501, "visitor": "a"},
]


@pytest.fixture
def client(shop, open_server, tmp_path):
    shop.save(tmp_path / "model")
    return open_server(tmp_path / "model", "--events")


def asked_at_once(client, bodies):
    async def answers():
        asked = (client.app.state.service.answer(ROUTE, body) for body in bodies)
        return await asyncio.gather(*asked, return_exceptions=True)

    return client.portal.call(answers)


@pytest.mark.parametrize("options", [{}, {"when": "live", "k": 5, "where": "stock>0"}])
def test_people_in_one_batch_get_their_own_lists(client, options, monkeypatch):
    service = client.app.state.service
    bodies = [schemas.RecommendRequest(**person, **options) for person in PEOPLE]
    sizes = []

    def counted(snapshot, together, max_clicks, answer=answering.recommend_people):
        sizes.append(len(together))
        return answer(snapshot, together, max_clicks)

    monkeypatch.setattr(answering, "recommend_people", counted)
    client.ask("/events", events=EVENTS[:3])
    for event in EVENTS[3:]:
        client.ask("/events", events=[event])
    for _ in ("before the merge", "after it"):
        for body, answer in zip(bodies, asked_at_once(client, bodies), strict=True):
            alone = answering.recommend(service._snapshot(service.arms.main, body), body)
            together = json.loads(answer)
            assert together["items"] == [pytest.approx(each, abs=1e-4) for each in alone["items"]]
            assert together.get("unknown", []) == ([501] if body.user == 501 else [])
        client.catch_up()
    assert sizes == [7, 5, 4] * 2


def test_one_unknown_user_fails_no_other_request(client):
    bodies = [schemas.RecommendRequest(user=user, on_unknown="raise") for user in (1, 501, 500)]
    client.ask("/events", events=EVENTS[:3])
    first, unknown, new = asked_at_once(client, bodies)
    assert isinstance(unknown, DataError)
    assert [len(json.loads(answer)["items"]) for answer in (first, new)] == [10, 10]


def test_a_click_counts_in_the_interests_of_its_user_alone(client):
    bodies = [schemas.RecommendRequest(user=user, when="vectors") for user in (1, 3)]

    def scores():
        answers = map(json.loads, asked_at_once(client, bodies))
        return [[item["score"] for item in answer["items"]] for answer in answers]

    before = scores()
    client.ask("/events", events=EVENTS[:2])
    unmerged = scores()
    client.catch_up()
    assert unmerged == [pytest.approx(each, abs=1e-4) for each in scores()]
    assert unmerged[0] != pytest.approx(before[0], abs=1e-2)
    assert unmerged[1] == pytest.approx(before[1], abs=1e-4)
