"""The one reading of a date in text, for logs, catalogues, conditions and the server.

A written time is a day, and perhaps a time of day and a zone. The time of day is cut out of all
cells at once. What remains has few distinct values, about one for each day, and those are read one
by one. Text that is not wholly understood is not read: general parsers such as dateutil guess, and
take GMT+8 to be behind UTC.
"""

import re
import unicodedata
import zoneinfo
from contextlib import suppress
from datetime import date
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.errors import DataError, quote_values, warn

# Hours ahead of UTC.
ZONES = {
    "z": 0, "ut": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "cet": 1, "mez": 1, "wat": 1,
    "cest": 2, "mesz": 2, "eet": 2, "cat": 2, "sast": 2, "eest": 3, "msk": 3, "eat": 3, "pkt": 5,
    "ict": 7, "wib": 7, "hkt": 8, "sgt": 8, "pht": 8, "awst": 8, "jst": 9, "kst": 9, "acst": 9.5,
    "aest": 10, "acdt": 10.5, "aedt": 11, "nzst": 12, "nzdt": 13, "brt": -3, "edt": -4, "est": -5,
    "cdt": -5, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8, "akdt": -8, "akst": -9, "hst": -10,
}  # fmt: skip
_SEVERAL_MEANINGS = {
    "cst": "-06:00 in North America, +08:00 in China",
    "ist": "+05:30 in India, +01:00 in Ireland, +02:00 in Israel",
    "bst": "+01:00 in Britain, +06:00 in Bangladesh",
    "ast": "-04:00 in the Atlantic, +03:00 in Arabia",
    "gst": "+04:00 in the Gulf, -02:00 in South Georgia",
    "sst": "+08:00 in Singapore, -11:00 in Samoa",
}
# In English, German, French, Spanish, Italian, Dutch and Portuguese. Three letters are enough.
_MONTHS = (
    "january januar jänner janvier enero gennaio januari janeiro",
    "february februar février febrero febbraio februari fevereiro",
    "march märz mrz mars marzo maart mrt março",
    "april avril abril aprile",
    "may mai mayo maggio mei maio",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre diciembre dicembre dezembro",
)
_MAX_LENGTH = 100
_SAMPLE = 100
_HOUR = 3600 * 10**6  # microseconds

# Arrow's zone for a column, and what to replace to make it ISO 8601.
_ISO_FORMS = (
    (None, "", ""),
    ("UTC", "", ""),
    ("UTC", " +", "+"),
    ("UTC", " -", "-"),
    ("UTC", " UTC", "Z"),
)
# Other ways to write the numbers, with the form that `_CLOCK` and `_DAYS` know.
_COMPACT_DAY = r"^((?:19|20)\d\d)(\d\d)(\d\d)"
_RESPELLINGS = (
    (_COMPACT_DAY + r"[ t_]?(\d\d)(\d\d)(\d\d)(\D|$)", r"\1-\2-\3 \4:\5:\6\7"),
    (_COMPACT_DAY + r"[ t_]?(\d\d)(\d\d)(\D|$)", r"\1-\2-\3 \4:\5\6"),
    (_COMPACT_DAY + r"(\d\d)$", r"\1-\2-\3 \4"),
    (_COMPACT_DAY + r"(\D|$)", r"\1-\2-\3\4"),
    (r"^(\d{4}-\d\d-\d\d[ t]\d\d)($|[z+-])", r"\1:00\2"),
    (r"(\d{4},? (?:at )?\d\d?) ?([ap]\.?m\b)", r"\1:00 \2"),
    (r"(\d)[時时](\d\d?)分(\d\d?)秒", r"\1:\2:\3"),
    (r"(\d)[時时](\d\d?)分", r"\1:\2"),
    ("\u2212", "-"),
)
_ANY_RESPELLING = "|".join(pattern for pattern, _ in _RESPELLINGS)
_CLOCK = (
    r"^(?P<before>|.*?[^\d+-])(?P<hour>\d\d?):(?P<minute>\d\d?)"
    r"(?::(?P<second>\d\d?)(?:[.,:](?P<fraction>\d{1,6})\d*)?)?(?P<after>.*)$"
)
# What every date has, which rules out most columns of other text or of numbers quickly.
_THREE_PARTS = r"^\s*(19|20)\d\d[01]\d[0-3]\d|\d\D+\d+\D+\d|\d\D{3,}\d|\D{3,}\d+\D+\d|[^\x00-\x7f]"
_CUT = "\x1f"  # stands where the time of day was
_MORNING = re.compile(r"(?<=\x1f) ?a\.? ?m\b\.?|午前|上午|오전")
_AFTERNOON = re.compile(r"(?<=\x1f) ?p\.? ?m\b\.?|午後|下午|오후")
# After an offset, the zone's name only repeats it, as in "GMT-0700 (Pacific Daylight Time)".
_OFFSET = re.compile(
    r"(?<=\x1f)[ ,(]*(?:gmt|utc?|z)? ?([+-])(0?\d|1[0-4])(?::?([0-5]\d))?(?![\d/.:-])"
    r"(?: ?\(.*\)| ?\[.*\]| [a-z]{3,5}\b)?"
)
_ZONE_NAME = re.compile(r"(?<=\x1f)[ ,(\[]*([a-z]+/[a-z][\w/+-]*|[a-z]{1,5}\b(?![-/. ]*\d\d?\b))")
_FILLER = re.compile(
    r"\b(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b|\b(at|of|de|um|uhr)\b"
    r"|\b(mo|di|mi|do|fr|sa|so)\b\.?|\b(montag|dienstag|mittwoch|donnerstag|freitag|samstag|sonntag)"
    r"|(?<=\d)(st|nd|rd|th)\b|[t:_@]?\x1f|\(\w\)|\w曜日?|[()\[\],]"
)
_YEAR = r"(?P<year>\d{4}|\d\d)"
_NAME = r"(?P<name>[^\W\d]{3,})"
_DAYS = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?P<year>\d{4})[-/.] ?(?P<month>\d\d?)[-/.] ?(?P<day>\d\d?)",
        rf"{_YEAR} ?[年년] ?(?P<month>\d\d?) ?[月월] ?(?P<day>\d\d?) ?[日일]",
        rf"(?P<first>\d\d?)[-/.] ?(?P<second>\d\d?)[-/.] ?{_YEAR}",
        rf"(?P<day>\d\d?)[-/. ]*{_NAME}[-/. ]*{_YEAR}",
        rf"{_NAME}[-/. ]+(?P<day>\d\d?)[-/. ]+{_YEAR}",
        rf"(?P<year>\d{{4}})[-/. ]{_NAME}[-/. ]+(?P<day>\d\d?)",
    )
)


class DateOrderError(DataError):
    """Dates such as 1/2/2024 don't show which number is the day."""


class UnknownZoneError(DataError):
    """A time's zone has a name with several meanings, or with none that is known."""


class Dates(NamedTuple):
    """What `read_dates` made of some cells.

    Attributes:
        times: Each cell's time in UTC, in microseconds, or NaT if it was not read.
        has_zone: Which cells named their zone. The others are taken to be in UTC.
        is_date: Which cells are written like dates, even if they were not read.
        day_first: Whether dates such as 1/2/2024 start with the day, if that is known.
        doubt: Why some dates were not read though nothing is wrong with them, or None.
    """

    times: np.ndarray
    has_zone: np.ndarray
    is_date: np.ndarray
    day_first: bool | None = None
    doubt: DataError | None = None

    @property
    def are_days(self) -> bool:
        """Whether no cell that was read has a zone, or a time of day other than midnight."""
        times = self.times[~np.isnat(self.times)]
        return not self.has_zone.any() and bool((times == times.astype("M8[D]")).all())

    def to_arrow(self) -> pa.Array:
        """Returns the times as days if they all are, and marked as UTC if any named its zone."""
        times = pa.array(self.times, from_pandas=True)
        if self.are_days:
            return times.cast(pa.date32())
        return times.cast(pa.timestamp("us", "UTC")) if self.has_zone.any() else times


class _Day(NamedTuple):
    """All that a cell says beside its time of day.

    Attributes:
        text: The day as it is written.
        parts: The groups of the pattern in `_DAYS` that it matches.
        zone: Hours ahead of UTC, or a name that is not in `ZONES`, or None.
        half: 0 for AM, 12 for PM, or -1 on a 24-hour clock.
    """

    text: str
    parts: dict[str, str]
    zone: float | str | None
    half: int


def read_dates(text: pa.Array | pa.ChunkedArray, day_first: bool | None = None) -> Dates:
    """Reads a column of text as times.

    Args:
        text: The cells, of which any may be null.
        day_first: Whether 1/2/2024 is 1 February. By default the column has to show it.
    """
    # Arrow reads ISO 8601 much faster, if all cells have a zone or none has.
    for zone, written, iso in _ISO_FORMS:
        with suppress(pa.ArrowInvalid):
            # A failing cast is slow on a long column, so its start is tried first.
            for cells in (text[:_SAMPLE], text):
                cells = pc.replace_substring(cells, written, iso) if written else cells
                times = cells.cast(pa.timestamp("us", zone)).to_numpy(zero_copy_only=False)
            is_date = ~np.isnat(times)
            return Dates(times, is_date & bool(zone), is_date, day_first)
    if not pc.any(pc.match_substring_regex(text, _THREE_PARTS)).as_py():
        nothing = np.zeros(len(text), bool)
        return Dates(np.full(len(text), "NaT", "M8[us]"), nothing, nothing, day_first)
    encoded = pa.chunked_array(text).fill_null("").dictionary_encode().combine_chunks()
    dates = _read_distinct(encoded.dictionary, day_first)
    rows = encoded.indices.to_numpy()
    return dates._replace(
        times=dates.times[rows], has_zone=dates.has_zone[rows], is_date=dates.is_date[rows]
    )


def _read_distinct(text: pa.Array, day_first: bool | None) -> Dates:
    text = _respelled(text)
    clocks = pc.extract_regex(text, _CLOCK)
    before, *numbers, fraction, after = clocks.flatten()
    hours, minutes, seconds = map(_whole_numbers, numbers)
    microseconds = _whole_numbers(pc.utf8_rpad(fraction, 6, "0"))
    rests = pc.coalesce(pc.binary_join_element_wise(before, after, _CUT), text).dictionary_encode()
    rows = rests.indices.to_numpy()
    days = [_day_of(rest) for rest in rests.dictionary.to_pylist()]

    midnights, day_first, doubt = _midnights(days, day_first)
    halves = np.array([day.half for day in days], np.int64)[rows]
    hours = np.where((halves >= 0) & (hours <= 12), hours % 12 + halves, hours)
    since_midnight = ((hours * 60 + minutes) * 60 + seconds) * 10**6 + microseconds
    times = midnights[rows] + since_midnight.astype("m8[us]")
    times[(minutes > 59) | (seconds > 59) | (since_midnight > 24 * _HOUR)] = "NaT"

    zones = list(dict.fromkeys(day.zone for day in days if day.zone is not None))
    places = {zone: place for place, zone in enumerate(zones)}
    zone_rows = np.array([places.get(day.zone, -1) for day in days], np.int64)[rows]  # type: ignore[arg-type]
    for place, zone in enumerate(zones):
        is_own = zone_rows == place
        try:
            times[is_own] = _in_utc(times[is_own], zone)
        except UnknownZoneError as error:
            times[is_own] = "NaT"
            doubt = doubt or error
    is_date = np.array([bool(day.parts) for day in days], bool)[rows]
    return Dates(times, zone_rows >= 0, is_date, day_first, doubt)


def _respelled(text: pa.Array) -> pa.Array:
    """Returns the text in lower case and with plain digits, and empties overlong cells."""
    text = pc.if_else(pc.less(pc.utf8_length(text), _MAX_LENGTH), text, "")
    if not pc.all(pc.string_is_ascii(text)).as_py():
        text = pc.utf8_normalize(text, "NFKC")
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    if pc.any(pc.match_substring_regex(text, _ANY_RESPELLING)).as_py():
        for pattern, replacement in _RESPELLINGS:
            text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def _whole_numbers(digits: pa.Array) -> np.ndarray:
    return pc.utf8_lpad(digits.fill_null(""), 1, "0").cast(pa.int64()).to_numpy()


def _day_of(rest: str) -> _Day:
    """Reads what is left of a cell without its time of day. It has no `parts` if it is no date."""
    rest = " ".join(re.split(r"[^\S\x1f]+", unicodedata.normalize("NFC", rest)))
    rest, is_morning = _MORNING.subn("", rest, 1)
    rest, is_afternoon = _AFTERNOON.subn("", rest, 1)
    half = 12 if is_afternoon else 0 if is_morning else -1
    rest = rest.replace(f"{_CUT} uhr", _CUT)
    zone: float | str | None = None
    if found := _OFFSET.search(rest):
        sign, hours, minutes = found.groups("0")
        zone = (int(hours) + int(minutes) / 60) * (-1 if sign == "-" else 1)
    elif found := _ZONE_NAME.search(rest):
        zone = ZONES.get(found[1], found[1])
    if found:
        rest = f"{rest[: found.start()]} {rest[found.end() :]}"
    text = " ".join(_FILLER.sub(" ", rest).split()).strip(" .-")
    for pattern in _DAYS:
        parts = found.groupdict() if (found := pattern.fullmatch(text)) else {}
        if parts and ("name" not in parts or parts["name"] in _months_by_name()):
            return _Day(text, parts, zone, half)
    return _Day(text, {}, None, -1)


@cache
def _months_by_name() -> dict[str, int]:
    """Returns the month for each beginning of a name that only one month has."""
    months: dict[str, set[int]] = {}
    for month, names in enumerate(_MONTHS, 1):
        for name in names.split():
            for length in range(3, len(name) + 1):
                months.setdefault(name[:length], set()).add(month)
    return {name: found.pop() for name, found in months.items() if len(found) == 1}


def _midnights(
    days: list[_Day], day_first: bool | None
) -> tuple[np.ndarray, bool | None, DataError | None]:
    """Returns the start of each day or NaT, whether days come first, and any doubt about that."""
    unordered = [day for day in days if "first" in day.parts]
    doubt = None
    if unordered and day_first is None:
        try:
            day_first = _proven_day_first(unordered)
        except DateOrderError as error:
            doubt = error
    order = ("day", "month", "year") if day_first else ("month", "day", "year")
    if not day_first and not doubt and _start_with_the_year(unordered):
        warn(f"reading dates such as {unordered[0].text!r} as year, month and day")
        order = ("year", "month", "day")

    def start_of(parts: dict[str, str]) -> date | None:
        if not parts or (doubt and "first" in parts):
            return None
        if "first" in parts:
            parts = dict(zip(order, parts.values(), strict=True))
        year = int(parts["year"])
        if len(parts["year"]) == 2:
            year += 2000 if year < 70 else 1900
        month = _months_by_name()[parts["name"]] if "name" in parts else int(parts["month"])
        with suppress(ValueError):
            return date(year, month, int(parts["day"]))
        return None

    return np.array([start_of(day.parts) for day in days], "M8[us]"), day_first, doubt


def _proven_day_first(days: list[_Day]) -> bool | None:
    """Returns whether dates such as 1/2/2024 start with the day, or None if it doesn't matter."""
    first, second, third = np.array([[*map(int, day.parts.values())] for day in days]).T
    problem = "day from month" if (first > 12).any() == (second > 12).any() else ""
    # With a two-digit year, either end may be the year. It is taken to be the end that varies
    # less. On a tie, only dashes suggest that it comes first.
    could_start_with_year = second.max() <= 12 and third.max() <= 31
    first_varies_less = np.ptp(first) < np.ptp(third) + ("-" in days[0].text)
    if not problem and could_start_with_year and first_varies_less:
        problem = "day from year (the order is ambiguous; year-month-day counts as month first)"
    if problem and (first != second).any():
        examples = dict.fromkeys(days[at].text for at in np.flatnonzero(first != second))
        raise DateOrderError(f"can't tell {problem} in {quote_values(examples, 2)}")
    return None if problem else bool((first > 12).any())


def _start_with_the_year(days: list[_Day]) -> bool:
    """Tells whether dates that don't start with the day can't start with the month either."""
    could = all(re.fullmatch(r"\d\d.(0\d|1[0-2]).\d\d", day.text) for day in days)
    return could and any(int(day.parts["first"]) > 12 for day in days)


def _in_utc(times: np.ndarray, zone: float | str) -> np.ndarray:
    """Converts the local times of a zone, which is given in hours or as a place."""
    if not isinstance(zone, str):
        return times - np.timedelta64(round(zone * _HOUR), "us")
    if zone in _SEVERAL_MEANINGS:
        meanings = _SEVERAL_MEANINGS[zone]
        raise UnknownZoneError(f"the time zone {zone.upper()} has several meanings ({meanings})")
    if "/" not in zone or zone not in _places():
        raise UnknownZoneError(f"the time zone {zone if '/' in zone else zone.upper()} is unknown")
    local = pa.array(times, from_pandas=True)
    # In the hour that occurs twice a year, nothing tells which is meant.
    known = pc.assume_timezone(local, _places()[zone], ambiguous="earliest", nonexistent="latest")
    return known.to_numpy(zero_copy_only=False)


@cache
def _places() -> dict[str, str]:
    return {name.lower(): name for name in zoneinfo.available_timezones()}
