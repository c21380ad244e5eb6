"""Times as a form has them: a date and a time of day in a named zone."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from mindrec.errors import ConfigError
from mindrec.models.placement_settings import read_rule_time


@cache
def known_zones() -> list[str]:
    """Returns the names of the time zones, with UTC first."""
    return ["UTC", *sorted(name for name in available_timezones() if "/" in name)]


def zone_named(name: str) -> ZoneInfo:
    """Returns the zone of this name, or UTC if there is none."""
    return ZoneInfo(name if name in known_zones() else "UTC")


def moment_of(value: str | float) -> datetime:
    """Reads a Unix time, or ISO 8601, which is in UTC unless it names a zone."""
    return read_rule_time(value) if isinstance(value, str) else datetime.fromtimestamp(value, UTC)


def in_zone(value: str | float, zone: ZoneInfo) -> datetime:
    """Returns a time in a zone. One at the very end of the calendar may have to stay in its own."""
    try:
        return moment_of(value).astimezone(zone)
    except OverflowError:
        return moment_of(value)


@dataclass
class TimeFields:
    """What was typed for one time. `stored` is the placement's own text, which may be finer."""

    day: str = ""
    time: str = ""
    stored: str = ""

    @classmethod
    def of(cls, stored: str | None, zone: ZoneInfo) -> "TimeFields":
        """Returns the fields that show a placement's time."""
        if not stored:
            return cls()
        moment = in_zone(stored, zone)
        return cls(moment.date().isoformat(), f"{moment:%H:%M}", stored)

    def setting(self, zone: ZoneInfo) -> str | None:
        """Returns the time in ISO 8601, or None if the fields are empty."""
        if not self.day and not self.time:
            return None
        try:
            if self.stored and self == TimeFields.of(self.stored, zone):
                return self.stored
            day = date.fromisoformat(self.day)
            moment = datetime.combine(day, time.fromisoformat(self.time or "00:00"), zone)
            exists = moment.astimezone(UTC).astimezone(zone).time() == moment.time()
        except (ValueError, OverflowError):
            raise ConfigError(
                "give a date such as 2027-01-08, and if you like a time such as 09:00"
            ) from None
        if self.time and not exists:
            raise ConfigError(f"the clocks in {zone} skip {self.time} on that day: choose another")
        return moment.isoformat(timespec="minutes")
