"""Records of forgotten users, which keep their old events out without holding their ids."""

import hashlib
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mindrec.data.clock import ZONE_SECONDS, Clock
from mindrec.data.events import has_zone, moments_of, with_linked_users
from mindrec.data.ids import canonical_text
from mindrec.data.times import Time, is_later, latest, listed, unix_nanoseconds
from mindrec.errors import ModelError, warn

SECRET_VARIABLE = "MINDREC_ERASURE_KEY"
_CALENDAR = Clock("dates")


class Key(NamedTuple):
    """Says how ids are hashed.

    An id is hashed twice: with the secret in `MINDREC_ERASURE_KEY`, if that is set, and then with
    the folder's random salt. `forget` can do the first step before it knows the folder.
    """

    salt: str  # empty until the erasure is saved
    fingerprint: str  # identifies the secret; empty if there is none

    @classmethod
    def unsalted(cls) -> "Key":
        """Returns the key for new erasures."""
        secret = _secret()
        return cls("", secret and _hashed("fingerprint", secret))

    def digests(self, ids: Iterable[Any]) -> list[str]:
        """Hashes user ids."""
        if self.fingerprint not in ("", Key.unsalted().fingerprint):
            raise ModelError(
                f"users were forgotten with another {SECRET_VARIABLE} than this process has, so "
                "they can't be recognised: set that variable as it was then"
            )
        secret = _secret() if self.fingerprint else ""
        digests = [_hashed(_spelled(user), secret) for user in ids]
        return [_hashed(digest, self.salt) for digest in digests] if self.salt else digests


class Erasure(NamedTuple):
    """Says when a user was forgotten."""

    time: Time  # on the model's clock: events up to this time stay out
    erased_at: float  # the real time, which tells two erasures of one user apart

    def joined(self, other: "Erasure") -> "Erasure":
        """Returns one erasure for two of the same user, with the later of each time."""
        return Erasure(latest([self.time, other.time]), max(self.erased_at, other.erased_at))

    def admits(self, moment: Time, has_zone: bool = False) -> bool:
        """Says whether an event at this time is known to have happened after the erasure.

        Exporting an old log in another form brings nobody back, nor does a wrong year.

        Args:
            moment: The event's time.
            has_zone: Whether that time, if it is a date, named its time zone.
        """
        if not is_later(moment, self.time):
            return False
        if _CALENDAR.is_possible(self.time) and not _CALENDAR.is_possible(moment):
            return False
        if self.is_current and isinstance(moment, str) and not has_zone:
            # The date may be in local time, and so look later than it is.
            return is_later(moment, self.erased_at + ZONE_SECONDS)
        return True

    def precedes(self, moment: Time) -> bool:
        """Says whether an event happened after the erasure was made, in whichever time zone."""
        if unix_nanoseconds(moment) is None or is_later(moment, time.time() + ZONE_SECONDS):
            return False
        return is_later(moment, self.erased_at + ZONE_SECONDS)

    @property
    def is_current(self) -> bool:
        """Whether it reaches to when it was made, give or take a minute, as for a current log."""
        return (unix_nanoseconds(self.time) or 0) > (self.erased_at - 60) * 10**9


@dataclass(frozen=True, eq=False)
class Erasures:
    """A set of erasures, by key and by the hash of the user's id."""

    by_key: dict[Key, dict[str, Erasure]] = field(default_factory=dict)

    @classmethod
    def of_users(cls, ids: Iterable[Any], until: Time) -> "Erasures":
        """Returns new erasures of these users' events up to a time."""
        key = Key.unsalted()
        erasure = Erasure(until, time.time())
        return cls.of_rows((key, digest, erasure) for digest in key.digests(ids))

    @classmethod
    def of_rows(cls, rows: Iterable[tuple[Key, str, Erasure]]) -> "Erasures":
        """Collects erasures. Two of the same user become one, with the later of each time."""
        by_key: dict[Key, dict[str, Erasure]] = {}
        for key, digest, erasure in rows:
            entries = by_key.setdefault(key, {})
            entries[digest] = erasure.joined(entries[digest]) if digest in entries else erasure
        return cls(by_key)

    def __iter__(self) -> Iterator[tuple[Key, str, Erasure]]:
        for key, entries in self.by_key.items():
            for digest, erasure in entries.items():
                yield key, digest, erasure

    def __len__(self) -> int:
        return sum(map(len, self.by_key.values()))

    def __or__(self, other: "Erasures") -> "Erasures":
        return Erasures.of_rows([*self, *other]) if other else self

    def __sub__(self, other: "Erasures") -> "Erasures":
        """Returns the erasures that `other` lacks, or has only up to an earlier time."""

        def is_new(key: Key, digest: str, erasure: Erasure) -> bool:
            known = other.by_key.get(key, {}).get(digest)
            return known is None or known.joined(erasure) != known

        return Erasures.of_rows(row for row in self if is_new(*row)) if self else self

    def made_after(self, moment: float) -> "Erasures":
        """Returns the erasures that were made after a Unix time."""
        return Erasures.of_rows(row for row in self if row[2].erased_at > moment)

    def salted_like(self, other: "Erasures") -> "Erasures":
        """Gives the unsaved erasures the salt that `other` uses, or else a new one."""
        salts = [key.salt for key in (*other.by_key, *self.by_key) if key.salt]
        salt = salts[0] if salts else secrets.token_hex(16)
        return Erasures.of_rows(
            (key, digest, erasure)
            if key.salt
            else (key._replace(salt=salt), _hashed(digest, salt), erasure)
            for key, digest, erasure in self
        )

    def reaching(self, until: Time) -> "Erasures":
        """Extends each erasure to this time, unless it reaches to when it was made already."""
        until_now = Erasures.of_rows(
            (key, digest, erasure._replace(time=until))
            for key, digest, erasure in self
            if not erasure.is_current
        )
        return self | until_now

    def reaching_each(self, ends: Mapping[Any, Time]) -> "Erasures":
        """Extends the erasures of some users, by id, each to a time of its own."""
        rows = [
            (key, digest, entries[digest]._replace(time=until))
            for key, entries in self.by_key.items()
            for digest, until in zip(key.digests(ends), ends.values(), strict=True)
            if digest in entries
        ]
        return self | Erasures.of_rows(rows)

    def find(self, ids: Iterable[Any]) -> dict[int, Erasure]:
        """Returns the position of each erased user among `ids`, with the erasure."""
        found: dict[int, Erasure] = {}
        ids = list(ids) if self else []
        for key, entries in self.by_key.items():
            for place, digest in enumerate(key.digests(ids)):
                if digest in entries:
                    found[place] = entries[digest].joined(found.get(place, entries[digest]))
        return found

    def admit(
        self, users: np.ndarray, ids: np.ndarray, times: np.ndarray | None, zones: np.ndarray | None
    ) -> np.ndarray:
        """Returns which events to keep: all but an erased user's that are not known to be later.

        Args:
            users: Each event's position among `ids`.
            ids: The distinct user ids.
            times: The events' times, as `Events` has them.
            zones: Which of those named their time zone.
        """
        found = self.find(ids.tolist())
        rows = np.flatnonzero(np.isin(users, list(found)))
        moments = [None] * len(rows) if times is None else listed(times[rows])
        is_kept = np.ones(len(users), bool)
        for row, moment in zip(rows, moments, strict=True):
            is_kept[row] = found[users[row]].admits(moment, zones is not None and zones[row])
        return is_kept

    def filter_events(self, events: pd.DataFrame) -> pd.DataFrame:
        """Does what `admit` does for a checked frame, and returns the rows that are kept."""
        if not self:
            return events
        # An erased user's anonymous events go too.
        events = with_linked_users(events)
        users, ids = pd.factorize(events["user_id"])
        zones = np.broadcast_to(has_zone(events), len(events))
        is_kept = self.admit(users, ids.to_numpy(), moments_of(events), zones)
        warn_of_forgotten(users[~is_kept])
        return events if is_kept.all() else events[is_kept]

    def filter_profiles(self, profiles: pd.DataFrame, active: Iterable[Any]) -> pd.DataFrame:
        """Drops the features of erased users, except of those who are `active` again."""
        ids = profiles["user_id"].tolist()
        erased = self.find(ids)
        if not erased:
            return profiles
        returned = set(map(_spelled, active))
        dropped = [place for place in erased if _spelled(ids[place]) not in returned]
        if dropped:
            warn(f"left out the features of {len(dropped):,} forgotten users")
        return profiles[~np.isin(np.arange(len(ids)), dropped)]


def warn_of_forgotten(users: np.ndarray) -> None:
    """Warns that events were left out, if any were. `users` has a code for each one's user."""
    if len(users):
        warn(f"left out {len(users):,} events of {len(set(users)):,} forgotten users")


def _spelled(user: Any) -> str:
    """Spells 196, "196" and "196.0" alike, since exports differ in that."""
    text = canonical_text(user)
    whole, _, fraction = text.partition(".")
    is_whole = fraction and not fraction.strip("0") and whole.removeprefix("-").isdecimal()
    return whole if is_whole else text


def _secret() -> str:
    secret = os.environ.get(SECRET_VARIABLE, "")
    return secret and hashlib.sha256(os.fsencode(secret)).hexdigest()


def _hashed(text: str, key: str) -> str:
    encoded = text.encode(errors="surrogatepass")
    return hashlib.blake2b(encoded, key=key.encode(), digest_size=16).hexdigest()
