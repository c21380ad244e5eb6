"""Kinds of event whose names say that they are no clicks, from a frame to a model's lists."""

import pandas as pd
import pytest

import mindrec
from mindrec.data.batch import Batch
from mindrec.data.interactions import Interactions
from mindrec.data.meanings import is_impression_kind, is_negative_kind


def log_of(*kinds):
    rows = range(len(kinds))
    return pd.DataFrame({"user_id": 1, "item_id": rows, "timestamp": rows, "event": kinds})


@pytest.mark.parametrize(
    "kind",
    ["remove_from_cart", "refund", "Product Removed", "Order Cancelled", "wc-refunded", "返品"],
)
def test_a_removal_or_a_refund_shows_no_interest_whenever_it_first_comes(kind):
    events = log_of("view", "view", kind)
    at_once = Interactions.of(events)
    later = Interactions.of(events[:2]).merge(Batch.of_frames(events[2:]).events).interactions
    for log in (at_once, later):
        assert (log.negative_kinds, log.histories.event_count) == ((kind.lower(),), 2)
    assert mindrec.split(events)[1].targets["item_id"].tolist() == [1]
    overruled = Interactions.of(events, negative_events=[])
    assert overruled.merge(Batch.of_frames(events).events).interactions.histories.event_count == 3


@pytest.mark.parametrize(
    "kind",
    ["view_item", "view_cart", "Product Viewed", "Coupon Removed", "partially_refunded", "list"],
)
def test_other_kinds_are_clicks(kind):
    assert not is_impression_kind(kind)
    assert not is_negative_kind(kind)


def test_views_of_a_list_are_not_learned_from_a_frame():
    with pytest.raises(mindrec.DataError, match="'view_item_list' say that an item was only shown"):
        mindrec.Recommender().fit(log_of("view_item", "view_item_list"))
