"""`apply`: the one way in which events and facts change a model.

`remember`, `update`, `set_items`, `forget`, `load`, the server and the walk through time all call
it, so the result does not depend on the route by which a change came.
"""

import logging
from dataclasses import replace
from typing import Protocol, Self, TypeVar

import numpy as np

from mindrec.data.batch import Batch, Events
from mindrec.data.cells import with_cells
from mindrec.data.erasures import Erasures
from mindrec.data.forgetting import later_events
from mindrec.data.impressions import merge_impressions
from mindrec.data.interactions import Interactions, Merged
from mindrec.data.times import Time
from mindrec.engine import Engine

log = logging.getLogger(__name__)


class State(Protocol):
    """An `Engine` or a baseline's ranker: a log, and what is counted from it."""

    @property
    def interactions(self) -> Interactions:
        """The users, the items, the histories and the clock."""

    def after(self, merged: Merged) -> Self:
        """Returns the state for a log in which some users' events have changed."""


StateT = TypeVar("StateT", bound=State)


def apply(state: StateT, batch: Batch) -> StateT:
    """Returns the state with a batch folded in, or the same object if the batch changes nothing.

    The events count at once, and training learns them later. A baseline takes only the events.
    """
    if not isinstance(state, Engine):
        return _with_events(state, batch.events)
    engine = _with_erasures(state, batch.erasures)
    if len(batch.links):
        engine = _after(engine, engine.interactions.merge_links(batch.links))
    if batch.cells:
        engine = engine.with_attributes(with_cells(engine.rules.attributes, batch.cells))
    if batch.placements:
        changed = {each.name: each for each in batch.placements}
        engine = replace(engine, placements={**engine.placements, **changed})
    engine = _with_events(engine, batch.events, batch.reached)
    shown = merge_impressions(engine.interactions, batch.impressions)
    return engine.after_impressions(shown) if len(shown.users) else engine  # type: ignore[return-value]


def _with_events(state: StateT, events: Events, reached: Time = None) -> StateT:
    if not len(events):
        return state
    merged = state.interactions.merge(events)
    if reached is not None:
        merged = merged._replace(interactions=merged.interactions.confirming(reached))
    log.debug("%s", merged.describe())
    return _after(state, merged)


def _after(state: StateT, merged: Merged) -> StateT:
    old = state.interactions
    new = merged.interactions
    has_changed = len(merged.users) or new.newest != old.newest or new.links is not old.links
    return state.after(merged) if has_changed else state


def _with_erasures(engine: Engine, erasures: Erasures) -> Engine:
    """Removes the erased users. One who has later events starts afresh, with only those."""
    erasures -= engine.interactions.erasures
    if not erasures:
        return engine
    removed, later = later_events(engine.interactions, erasures)
    if removed:
        engine = _with_events(engine.without_users(np.array(removed)), later)
    return replace(engine, interactions=engine.interactions.with_erasures(erasures))
