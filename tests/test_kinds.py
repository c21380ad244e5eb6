from enum import IntEnum
from types import MappingProxyType

import numpy as np
import pytest

from mindrec import ConfigError
from mindrec.kinds import Choice, Number, Switch
from mindrec.models.options import Name, NumberMap, SeenPeriods

WHOLE = Number(1, 10**12)
SHARE = Number(0.0, 1)
CAPS = NumberMap("attribute", "count", WHOLE, example=("brand", 2))


@pytest.mark.parametrize(
    ("kind", "value", "plain"),
    [
        (WHOLE, np.uint8(3), 3),
        (WHOLE, IntEnum("Length", "ONE").ONE, 1),
        (SHARE, 1, 1.0),
        (SHARE, np.int64(1), 1.0),
        (SHARE, np.float32(0.5), 0.5),
        (Switch(), np.True_, True),
        (SeenPeriods(), np.False_, False),
        (SeenPeriods(), np.str_("14d"), "14d"),
        (Name(), np.str_("price"), "price"),
        (CAPS, MappingProxyType({np.str_("brand"): np.int32(2)}), {"brand": 2}),
    ],
)
def test_a_valid_value_comes_back_as_pythons_own(kind, value, plain):
    assert repr(kind.check("it", value)) == repr(plain)


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        *((WHOLE, value, "must be a whole number from 1 to") for value in (True, 2.0, "2", 10**30)),
        *((SHARE, value, "must be a number from 0.0 to 1") for value in (True, np.True_, np.nan)),
        *((SHARE, value, "must be a number") for value in (10**400, np.array([0.5]), "0.5", None)),
        (Switch(), 1, "must be True or False, not 1"),
        (SeenPeriods(), 14, "or a duration, or those by kind"),
        (Choice(["live", "later"]), "lvie", "did you mean 'live'"),
        (Name(), b"price", "takes the name of an attribute"),
        (CAPS, {1: 2}, 'must map attributes to counts, as in {"brand": 2}'),
        (CAPS, {"brand": 0}, "the it of 'brand' must be a whole number"),
        (CAPS, dict.fromkeys(map(str, range(65)), 1), "may have 64 entries"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "",
)
def test_an_error_says_what_was_expected(kind, value, message):
    with pytest.raises(ConfigError, match=message):
        kind.check("it", value)
