"""The model of a shop that has a catalogue and no log yet.

Its item vectors are random projections of the items' features, so items that share title words and
categories lie close together. Its ranking has fixed weights for that likeness, the trend and the
links, and the last two follow the live events.
"""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from mindrec.config import Config, LogShape, resolve
from mindrec.data.attributes import Attributes
from mindrec.data.clock import DAY, Clock
from mindrec.data.features import Features, check_features
from mindrec.data.interactions import Interactions
from mindrec.engine import Engine, TrainedNetwork
from mindrec.errors import DataError, ModelError
from mindrec.models.features import SideInformation
from mindrec.nn.network import Network
from mindrec.ranking.link_table import LinkTable
from mindrec.ranking.weights import HALF_LIVES, Ranking, Weights
from mindrec.ranking.whens import LATER, LIVE, NOW
from mindrec.storage.folder import change_of, has_model
from mindrec.storage.model_files import Stored
from mindrec.storage.saving import load_model, save_model
from mindrec.storage.unsaved import Unsaved, random_id
from mindrec.system import require_writable, setup_errors_as
from mindrec.training.stopping import UNTRAINED

log = logging.getLogger(__name__)

DIM = 128  # the noise in the likeness of two items falls with the root of this
ID_SHARE = 0.1  # of the usual random id vectors, which only tell equal features apart
SPAN_DAYS = 30  # the length of the log that its ranking assumes
MAX_CLOCK_LAG_DAYS = 7

_TREND = {"trend.3": 0.5, "trend.4": 0.5, "trend.unclicked": -0.5}
_TASTE = {"interest.best": 0.02, "interest.taste": 0.2, "together.users": 0.5, "shown.passes": -1.0}
_VISIT = {"interest.visit_recent": 0.4, "together.visit_recent_both_share": 0.5}
_WEIGHTS = {
    NOW.name: Weights(_TREND | _TASTE | _VISIT, _TREND),
    LIVE.name: Weights(_TREND | _TASTE | _VISIT, _TREND),
    LATER.name: Weights(_TREND | _TASTE, _TREND),
}


def is_untrained(engine: Engine) -> bool:
    """Say whether a model still waits for its first training."""
    return engine.trained.record.get("outcome") == UNTRAINED


def start_folder(folder: Path, items: pd.DataFrame, store: str | None = None) -> None:
    """Save the untrained model of a catalogue in a folder, unless that has a model by now."""
    with setup_errors_as(ModelError):
        require_writable(folder)
    with change_of(folder):  # several servers may start at once
        if not has_model(folder):
            stored = Stored(untrained_engine(items), Config(), "auto")
            save_model(folder, stored, Unsaved(training_id=random_id()), store=store)
            log.info("starting from a catalogue of %s items", f"{len(items):,}")


def untrained_engine(items: pd.DataFrame) -> Engine:
    """Return an engine that knows these items, and whose clock stands at the real time."""
    if items.empty:
        raise DataError("the catalogue has no items")
    clock = Clock("dates")
    histories = replace(Interactions().histories, times=np.zeros(0, np.int64))
    empty = _at_present(Interactions(histories=histories, clock=clock))
    empty = empty.with_ids(items=check_features(items, "item_id")["item_id"])
    side = SideInformation(empty, Features(words=True), Features(), Attributes())
    side = side.with_frames(items, None, is_new=True)
    interactions = side.interactions.all_learned()

    size = interactions.catalogue_size
    architecture, schedule = resolve(Config(dim=DIM), LogShape(1, size, 1))
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(schedule.seed)
        network = Network(architecture, side.items, side.users, 0)
        network.items.ids.weight.mul_(ID_SHARE)
    record = {"outcome": UNTRAINED, "epochs": [], "best_epoch": 0}
    trained = TrainedNetwork(network, schedule, side.items, side.users, (), record)

    day = clock.ticks(DAY)
    half_lives = day * HALF_LIVES
    no_neighbours = sparse.csr_array((size, size), dtype=np.float32)
    ranking = Ranking(
        SPAN_DAYS * day, day, half_lives, half_lives[1:], _WEIGHTS, no_neighbours, LinkTable()
    )
    return Engine.of(trained, interactions, side.attributes, ranking)


def keep_current(engine: Engine, folder: Path, store: str | None) -> None:
    """Move the clock of a folder's untrained model to the real time, if it has fallen far behind.

    A shop may open months after its server, and events get no times on a log that is out of date.
    """
    now = _at_present(engine.interactions)
    if now.newest - engine.interactions.newest > MAX_CLOCK_LAG_DAYS * engine.day:
        stored, unsaved = load_model(folder, torch.device("cpu"), store=store)
        current = stored.engine.with_interactions(_at_present(stored.engine.interactions))
        changed = replace(unsaved, is_changed=True)
        save_model(folder, stored._replace(engine=current), changed, store=store)


def _at_present(interactions: Interactions) -> Interactions:
    return replace(interactions, newest=interactions.clock.wall() or interactions.newest)
