"""The one reading of dates, and the places that use it."""

from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindrec.data.dates import read_dates
from mindrec.io.filters import Condition

pytestmark = pytest.mark.filterwarnings("error")

# Each is 14:05 UTC on 29 February 2028.
SPELLINGS = [
    "2028-02-29T14:05:00Z",
    "2028-02-29 22:05 GMT+8",
    "2028-02-29 19:35:00 UTC+5:30",
    "2028-02-29 19:35:00 +530",
    "2028-02-29 11:05:00\u221203",
    "2028-02-29 09:05:00.000000000 -0500 EST",
    "2028-02-29 09:05 (UTC-05:00)",
    "2028-02-29T15:05+01:00[Europe/Paris]",
    "2028-02-29 15:05:00 Europe/Paris",
    "2028-03-01 01:05 AEDT",
    "Tue Feb 29 2028 06:05:00 GMT-0800 (Pacific Standard Time)",
    "Tue, 29 Feb 2028 14:05:00 GMT",
    "Tue Feb 29 06:05:00 PST 2028",
    "Tue Feb 29 16:05:00 +0200 2028",
    "[29/Feb/2028:07:05:00 -0700]",
    "February 29th, 2028 at 9:05 a.m. EST",
    "Feb-29-28 2:05PM",
    "Feb 29, 2028 3 PM +00:55",
    "29FEB2028:14:05:00",
    "Di., 29. Februar 2028 um 15:05 Uhr MEZ",
    "14:05 29.02.2028",
    "2/29/2028, 2:05:00\u202fPM",
    "20280229 140500",
    "20280229T230500+0900",
    "2028年2月29日(火) 午後11時05分 JST",
    "\uff12\uff10\uff12\uff18年\uff12月\uff12\uff19日 14:05",
    "2028. 2. 29. 오후 2:05",
]
MOMENT = np.datetime64("2028-02-29T14:05")


@pytest.mark.parametrize("text", SPELLINGS)
def test_a_spelling_is_one_moment_in_a_column_and_in_a_condition(text):
    assert read_dates(pa.array([text, None])).times[0] == MOMENT
    cells = pa.array(MOMENT + np.array([-1, 0, 1], "m8[s]"))
    assert Condition("at", ">=", text).holds_for_items(cells).tolist() == [False, True, True]
    assert Condition("at", "=", f'"{text}"').holds_for_items(cells).tolist() == [False, True, False]


def test_spellings_may_be_mixed():
    assert (
        read_dates(pa.array([text for text in SPELLINGS if not text.startswith("2/29")])).times
        == MOMENT
    ).all()


@pytest.mark.parametrize(
    "text",
    [
        "2028-02-30",
        "2028-13-01",
        "2028-02-29 25:00",
        "2028-02-29 10:61",
        "2028-02-29 10:00 +25:00",
        "2028-02-29 10:00 02:00",
        "2028-02-29+02:00",
        "2028-02-01/2028-02-29",
        "2028-02-01T00:00+0100/2028-02-29T00:00+0100",
        "2028-02-29 10:00 - 12:00",
        "令和10年2月29日",
        "Feb 29 14:05:00",
        "14:05",
        "10 12 14",
        "",
    ],
)
def test_text_that_is_not_wholly_one_time_is_not_read(text):
    assert np.isnat(read_dates(pa.array([text])).times[0])


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        ("2028-02-29 10:00 CST", "CST has several meanings"),
        ("Tue Feb 29 10:00:00 IST 2028", "IST has several meanings"),
        ("2028-02-29 10:00 (BST)", "BST has several meanings"),
        ("2028-02-29 10:00 XYZT", "XYZT is unknown"),
        ("2028-02-29 10:00 Mars/Olympus", "mars/olympus is unknown"),
        ("2/3/2028", "day from month"),
    ],
)
def test_a_doubt_is_named_and_nothing_is_guessed(text, doubt):
    dates = read_dates(pa.array([text]))
    assert np.isnat(dates.times[0])
    assert doubt in str(dates.doubt)


@given(
    moment=st.datetimes(datetime(1971, 1, 1), datetime(2069, 1, 1)),
    quarters=st.integers(-48, 56),
    form=st.sampled_from(
        [
            "%Y-%m-%dT%H:%M:%S.%f%z",
            "%Y/%m/%d %I:%M:%S.%f %p %Z",
            "%a %b %d %Y %H:%M:%S.%f GMT%z",
            "%d/%b/%Y:%H:%M:%S,%f %z",
            "%d.%m.%y %H:%M:%S.%f %z",
        ]
    ),
)
def test_what_python_writes_in_any_zone_comes_back(moment, quarters, form):
    local = moment.replace(tzinfo=timezone(timedelta(minutes=15 * quarters)))
    dates = read_dates(pa.array([local.strftime(form)]), day_first=True)
    assert pd.Timestamp(dates.times[0], tz="UTC") == local
