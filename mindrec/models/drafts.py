"""Settings that are made from others: for an A/B test, for its end, and for another day."""

from mindrec.data.placements import CHALLENGER
from mindrec.errors import ConfigError
from mindrec.models.placement_settings import RULES, Fields, rules_of


def starting_test(settings: Fields, tried: Fields, share: float) -> Fields:
    """Return `settings` with a test in which a `share` of people get `tried` instead."""
    main = ending_test(settings, "main")
    names = [name for name in main | tried if main.get(name) != tried.get(name)]
    if not names:
        raise ConfigError("a test needs a change to try: make one first")
    if not 0 < share < 1:
        raise ConfigError("a test needs people on both sides: choose a share such as 50%")
    changes = {name: tried.get(name) for name in names}
    return main | {CHALLENGER: {"share": share, "seed": 0, "settings": changes}}


def ending_test(settings: Fields, winner: str) -> Fields:
    """Return the settings that the arm `winner` has, "main" or "challenger", for everyone."""
    ended = dict(settings)
    test = ended.pop(CHALLENGER, None)
    if test and winner == CHALLENGER:
        ended |= test["settings"]
    return {name: value for name, value in ended.items() if value is not None}


def as_of(settings: Fields, time: float) -> Fields:
    """Return well-formed settings in which the rules apply now that would at a Unix time."""
    changed = dict(settings)
    if rules := settings.get(RULES):
        changed[RULES] = [
            {name: value for name, value in written.items() if name not in ("from", "until")}
            for written, rule in zip(rules, rules_of(RULES, rules, RULES), strict=True)
            if rule.start <= time < rule.end
        ]
    if test := settings.get(CHALLENGER):
        changed[CHALLENGER] = test | {"settings": as_of(test["settings"], time)}
    return changed
