"""The lists of a whole page: several placements, with no item repeated between them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from mindrec.data.sequences import Sequences
from mindrec.engine import Engine
from mindrec.errors import ConfigError, quote_values
from mindrec.models import answers
from mindrec.models.options import as_texts
from mindrec.models.placement_settings import REPLACEABLE
from mindrec.models.placements import placed
from mindrec.models.request import EncodedRequest, PlacementUse, Request
from mindrec.ranking.listing import pins_of
from mindrec.ranking.pairs import union, without
from mindrec.retrieval.index import Lists

MAX_PAGE_PLACEMENTS = 20


def checked_names(placements: str | Iterable[str]) -> tuple[str, ...]:
    """Return the names of a page's placements, which must be few and distinct."""
    names = as_texts(placements, "placements")
    if not 1 <= len(names) <= MAX_PAGE_PLACEMENTS:
        raise ConfigError(f"a page has 1 to {MAX_PAGE_PLACEMENTS} placements, not {len(names)}")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigError(f"a page has each placement once, and {quote_values(repeated)} repeats")
    return names


def page(engine: Engine, placements: str | Iterable[str], request: Request) -> pd.DataFrame:
    """Answer `Recommender.page`."""
    names = checked_names(placements)
    request = request.reusable()
    left_out = set(REPLACEABLE) - ({"attributes"} if request.attributes is not None else set())
    asked = []
    for name in names:
        own = replace(request, placement=PlacementUse(name, left_out))
        asked.append(placed(own, engine).encode(engine))
        request = replace(request, on_unknown="ignore")  # the first has reported the unknown ids
    frames = [
        answers.frame_of(engine, each, listed).assign(placement=name)
        for name, each, listed in zip(names, asked, page_lists(engine, asked), strict=True)
    ]
    if any("explored" in frame for frame in frames):
        frames = [each.assign(explored=each.get("explored", False)) for each in frames]
    rows = pd.concat(frames, ignore_index=True)
    return rows[["placement", *rows.columns.drop("placement")]]


def page_lists(engine: Engine, asked: list[EncodedRequest]) -> list[Lists]:
    """Return the lists of some requests for the same users, each without the earlier ones' items.

    An item is kept for the first placement that pins it, even if an earlier one would list it.
    """
    views = [engine.view(each.options.when, each.options.for_accounts) for each in asked]
    pins = [_pinned_items(view, each) for view, each in zip(views, asked, strict=True)]
    listed = Sequences.empty(len(asked[0].query))
    found = []
    for number, (view, request) in enumerate(zip(views, asked, strict=True)):
        kept_for_later = without(union(pins[number:]), pins[number])
        taken = listed.join(kept_for_later)
        # Another placement's `when` may have new items that this one's catalogue lacks.
        taken = taken.keep(taken.items < view.interactions.catalogue_size)
        found.append(request._replace(query=request.query.excluding(taken)).lists(view.lists))
        listed = listed.join(Sequences.from_table(found[-1].items))
    return found


def _pinned_items(view: Engine, asked: EncodedRequest) -> Sequences:
    """Return the items that are pinned within each user's list."""
    rows = [np.zeros(0, np.int64)]
    items = [np.zeros(0, np.int32)]
    for own, part in asked.parts():
        if part.options.pins:
            pinned = pins_of(view, part.query, part.options).items(part.options.k)
            rows.append(own[pinned.rows()])
            items.append(pinned.items)
    return Sequences.from_pairs(np.concatenate(rows), np.concatenate(items), len(asked.query))
