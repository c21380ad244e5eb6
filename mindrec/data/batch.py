"""`Batch`: the one form of everything that changes a model, however it arrived."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mindrec.data.cells import Cells
from mindrec.data.erasures import Erasures
from mindrec.data.events import (
    as_events,
    as_impressions,
    has_zone,
    id_hashes_of,
    kinds_of,
    moments_of,
    tokens_of,
)
from mindrec.data.placements import Placement
from mindrec.data.times import Time, listed
from mindrec.data.visitors import are_tokens


class Labels(NamedTuple):
    """A column of ids or names, as its distinct `values` and each row's place among them.

    The values are in the order of their first row. Place -1 stands for no value.
    """

    places: np.ndarray
    values: np.ndarray

    @classmethod
    def of_column(cls, column: pd.Series) -> "Labels":
        places, values = pd.factorize(column)
        return cls(places.astype(np.int32), values.to_numpy())

    @classmethod
    def of_list(cls, values: Iterable[Any]) -> "Labels":
        """Encodes Python values, of which "" stands for none."""
        distinct: dict[Any, int] = {}
        places = [
            -1 if value == "" else distinct.setdefault(value, len(distinct)) for value in values
        ]
        return cls(np.array(places, np.int32), np.fromiter(distinct, object, len(distinct)))

    def take(self, rows: np.ndarray | slice) -> "Labels":
        """Returns some rows, with only the values that they use."""
        places = self.places[rows].copy()
        has_value = places >= 0
        places[has_value], used = pd.factorize(places[has_value])
        return Labels(places, self.values[used])

    def tolist(self) -> list[Any]:
        """Returns each row's value, or "" if it has none."""
        values = [*self.values.tolist(), ""]
        return [values[place] for place in self.places.tolist()]


@dataclass(frozen=True, eq=False)
class Events:
    """A checked table of events, or of impressions with a row for each item that was shown.

    Attributes:
        users: The raw ids of the users, or for anonymous rows the tokens of their visitors.
        items: The raw ids of the items.
        kinds: The names of the kinds, in lower case.
        times: Dates in UTC, durations or numbers, or objects that are each a `Time`. None if no
            row has a time.
        has_zone: Which rows' dates named their time zone. The others may be in local time.
        clicks: For impressions, which were clicked, if that was reported.
        arrivals: The Unix time at which the store took each row. None for rows that arrive now.
        own_times: For live rows, which came with their time. The server stamped the others.
        list_ids: For live rows, the served list that each names, or None.
        values: For live events, what each was worth, or None.
        visitors: The tokens of the visitors of rows that have a user too. None if no row has both.
        were_judged: All true for rows that are read back from a log, which has admitted them and
            judged their times already. Otherwise None.
        id_hashes: The hash of each row's `event_id`, or 0. None for a frame without such ids.
    """

    users: Labels
    items: Labels
    kinds: Labels
    times: np.ndarray | None = None
    has_zone: np.ndarray | None = None
    clicks: np.ndarray | None = None
    arrivals: np.ndarray | None = None
    own_times: np.ndarray | None = None
    list_ids: np.ndarray | None = None
    values: np.ndarray | None = None
    visitors: Labels | None = None
    were_judged: np.ndarray | None = None
    id_hashes: np.ndarray | None = None

    @classmethod
    def of_frame(cls, frame: pd.DataFrame) -> "Events":
        """Converts a frame that `as_events` has checked."""
        if frame.empty:
            return NO_EVENTS
        kinds, names = kinds_of(frame)
        users = Labels.of_column(frame["user_id"])
        visitors = None
        if "visitor_id" in frame:
            has_user = ~are_tokens(users.values)[users.places]
            places = np.full(len(frame), -1, np.int32)
            places[has_user], tokens = tokens_of(frame["visitor_id"][has_user])
            visitors = Labels(places, tokens) if len(tokens) else None
        return cls(
            users,
            Labels.of_column(frame["item_id"]),
            Labels(kinds, np.array(names, object)),
            moments_of(frame),
            np.broadcast_to(has_zone(frame), len(frame)),
            visitors=visitors,
            id_hashes=id_hashes_of(frame),
        )

    @classmethod
    def of_impressions(cls, frame: pd.DataFrame) -> "Events":
        """Converts a frame that `as_impressions` has checked."""
        events = cls.of_frame(frame.drop(columns=["event", "event_id"], errors="ignore"))
        clicks = frame["click"].to_numpy(bool) if "click" in frame else None
        return replace(events, clicks=clicks, visitors=None)  # only an event links

    @classmethod
    def of_live(
        cls,
        users: Sequence[str],
        items: Sequence[str],
        times: Sequence[Time],
        own_times: Sequence[bool],
        list_ids: Sequence[str | None] | None = None,
        kinds: Sequence[str] | None = None,
        values: Sequence[float | None] | None = None,
        visitors: Sequence[str | None] = (),
        *,
        has_zone: Sequence[bool] | None = None,
        arrivals: Sequence[float] | None = None,
        id_hashes: Iterable[int | None] | None = None,
    ) -> "Events":
        """Builds a table from what a site reported, with a list for each column."""
        count = len(users)

        def objects(column: Sequence[Any] | None) -> np.ndarray:
            return np.empty(count, object) if column is None else np.array(column, object)

        hashes = [0] * count if id_hashes is None else [each or 0 for each in id_hashes]
        return cls(
            Labels.of_list(users),
            Labels.of_list(items),
            Labels.of_list([""] * count if kinds is None else kinds),
            objects(times),
            np.zeros(count, bool) if has_zone is None else np.array(has_zone, bool),
            arrivals=None if arrivals is None else np.array(arrivals, np.float64),
            own_times=np.array(own_times, bool),
            list_ids=objects(list_ids),
            values=objects(values),
            visitors=Labels.of_list(each or "" for each in visitors) if any(visitors) else None,
            id_hashes=np.array(hashes, np.int64),
        )

    @classmethod
    def stack(cls, parts: Sequence["Events"]) -> "Events":
        """Concatenates a few small tables that have the same columns, but for `visitors`."""
        if len(parts) == 1:
            return parts[0]

        def joined(columns: list[Any]) -> Any:
            if any(isinstance(each, Labels) for each in columns):
                pairs = zip(columns, parts, strict=True)
                lists = (
                    [""] * len(part) if each is None else each.tolist() for each, part in pairs
                )
                return Labels.of_list(chain.from_iterable(lists))
            return None if columns[0] is None else np.concatenate(columns)

        return cls(*(joined([vars(part)[name] for part in parts]) for name in vars(parts[0])))

    def __len__(self) -> int:
        return len(self.users.places)

    def take(self, rows: np.ndarray | slice) -> "Events":
        """Returns some rows, chosen by their numbers, a mask or a slice."""

        def taken(column: Any) -> Any:
            if isinstance(column, Labels):
                return column.take(rows)
            return None if column is None else column[rows]

        return Events(*map(taken, vars(self).values()))

    def listed_times(self) -> list[Time]:
        """Returns each row's time in the form that the store keeps."""
        return [None] * len(self) if self.times is None else listed(self.times)

    def admitted(self, erasures: Erasures) -> np.ndarray:
        """Returns which rows are not of erased users, or are known to be later than the erasure.

        The store has kept the others out of the rows that come from it.
        """
        if not erasures or not len(self) or self.arrivals is not None:
            return np.ones(len(self), bool)
        return erasures.admit(*self.users, self.times, self.has_zone)


NO_EVENTS = Events.of_live([], [], [], [])


@dataclass(frozen=True, eq=False)
class Batch:
    """Checked changes that arrive together. `mindrec.state.apply` folds them into a model.

    Attributes:
        events: What users did.
        impressions: What users were shown.
        cells: New values of items' attributes, in the order in which they were set.
        erasures: The users to forget. They come before the rest, which may hold later events.
        links: Links that are known from another model, as `linking.links_of` returns them.
        placements: New revisions of placements, oldest first.
        reached: A time that is known to have passed, as a later version's clock has reached it.
    """

    events: Events = NO_EVENTS
    impressions: Events = NO_EVENTS
    cells: Sequence[Cells] = ()
    erasures: Erasures = field(default_factory=Erasures)
    links: Events = NO_EVENTS
    placements: Sequence[Placement] = ()
    reached: Time = None

    @classmethod
    def of_frames(cls, events: Any = None, impressions: Any = None) -> "Batch":
        """Checks a frame of events and one of impressions, either of which may be None."""
        tables: dict[str, Any] = {}
        if events is not None:
            tables["events"] = Events.of_frame(as_events(events, allow_empty=True))
        if impressions is not None:
            tables["impressions"] = Events.of_impressions(as_impressions(impressions))
        return cls(**tables)
