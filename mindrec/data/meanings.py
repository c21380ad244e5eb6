"""The kinds of event whose names say that they are no clicks.

The names are those of the e-commerce events that GA4, Segment and Snowplow document, and the words
with which shops and tills mark a refund. They are compared by their letters alone.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any

_LISTED_KINDS = 12
_LIST = "(item|product)?s?list|promo(tion)?|productcategory|collection|searchresults?"
_IMPRESSION = re.compile(
    rf"view(ed)?({_LIST})|({_LIST})(view(ed)?|filtered)"
    "|(item|product|list|promo(tion)?|recommendation)?(impressions?|shown)"
)
_CONTAINER = "(cart|basket|bag|wishlist)"
_NEGATIVE = re.compile(
    rf"(item|product)?removed?(item|product)?(from)?{_CONTAINER}|{_CONTAINER}remov(ed?|al)"
    "|(item|product)removed|removed?(item|product)|dislike"
    "|(wc|order|purchase|payment|sale|item|product)?"
    "(refund(ed)?|return(ed)?|cancel(l?ed|lation)|voided)(order)?"
    "|storno|storniert|retoure|rückgabe|erstattung|erstattet|返品|返金|取消|キャンセル"
)


def is_impression_kind(kind: str) -> bool:
    """Tells whether a kind of event, such as `view_item_list`, says that an item was only shown."""
    return _IMPRESSION.fullmatch(_letters(kind)) is not None


def is_negative_kind(kind: str) -> bool:
    """Tells whether a kind of event, such as `remove_from_cart` or `refund`, shows no interest."""
    return _NEGATIVE.fullmatch(_letters(kind)) is not None


def negative_among(kinds: Iterable[str]) -> tuple[str, ...]:
    """Returns those of the kinds whose names say that they show no interest."""
    return tuple(filter(is_negative_kind, kinds))


def describe_kinds(reading: dict[str, Any], negative: Collection[str] | None = None) -> list[str]:
    """Says in a few lines how each of a log's kinds will count, with its number of rows.

    Args:
        reading: What the reader noted of the log.
        negative: The kinds that show no interest. By default their names decide.
    """
    kinds = reading.get("kinds", {})
    negative = negative_among(kinds) if negative is None else [each.lower() for each in negative]
    groups = {
        "show interest": {kind: count for kind, count in kinds.items() if kind not in negative},
        "show no interest": {kind: count for kind, count in kinds.items() if kind in negative},
        "are impressions": reading.get("impression_kinds", {}),
    }
    lines = []
    for meaning, counts in groups.items():
        named = [f"{kind or 'no kind':.40} ({count:,})" for kind, count in counts.items()]
        more = f" and {len(named) - _LISTED_KINDS} more" if len(named) > _LISTED_KINDS else ""
        if named:
            lines.append(f"kinds that {meaning}: {', '.join(named[:_LISTED_KINDS])}{more}")
    return lines


def _letters(kind: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", kind).lower())
