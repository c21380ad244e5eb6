"""Training from scratch on the log that a model holds: for the first time, or after many updates.

docs/measurements.md has the figures behind both thresholds.
"""

import time
from dataclasses import replace

import numpy as np
import torch

from mindrec.config import Config, resolve
from mindrec.data.catalogue_features import afresh, following
from mindrec.data.features import Features
from mindrec.data.impressions import pruned
from mindrec.engine import Engine
from mindrec.errors import ConfigError
from mindrec.storage.saving import load_model, save_model
from mindrec.storage.unsaved import random_id
from mindrec.system import choose_device, setup_errors_as
from mindrec.training.check import checked_retraining
from mindrec.training.fitting import Fit, diverged
from mindrec.training.ranking_fit import RankingSplit
from mindrec.updates.learning import Updater
from mindrec.updates.untrained import is_untrained

# Updates keep the settings, the title words and the half-lives that suited the log at its last
# training from scratch. So one is due once they have learned this share of the log.
MAX_UPDATED_SHARE = 0.5
# The first training waits for so many events that follow another by the same person.
MIN_FIRST_TARGETS = 2000
MIN_FIRST_PEOPLE = 30  # one person's clicks, as of a test, teach nothing about others
# It also waits until the ranking can be fitted, but for no more of those events than this.
MAX_FIRST_TARGETS = 10_000


def is_due(engine: Engine) -> bool:
    """Say whether a model should be trained from scratch."""
    targets = _targets_by_person(engine)
    if is_untrained(engine):
        if len(targets) < MIN_FIRST_PEOPLE or targets.sum() < MIN_FIRST_TARGETS:
            return False
        if targets.sum() >= MAX_FIRST_TARGETS:
            return True
        return RankingSplit.of(engine.interactions.all_learned(), np.zeros(0, np.uint8)) is not None
    limit = MAX_UPDATED_SHARE * engine.interactions.histories.event_count
    return len(targets) > 0 and bool(engine.notes.updated_events >= limit)


def describe_wait(engine: Engine) -> str:
    """Say how near an untrained model is to its first training."""
    targets = _targets_by_person(engine)
    return (
        f"{targets.sum():,} events follow another, from {len(targets):,} people; "
        f"the first training needs {MIN_FIRST_TARGETS:,} from {MIN_FIRST_PEOPLE}, "
        f"or up to {MAX_FIRST_TARGETS:,} if few people return"
    )


def _targets_by_person(engine: Engine) -> np.ndarray:
    lengths = engine.interactions.histories.lengths
    return lengths[lengths > 1] - 1


def retrain(updater: Updater) -> int:
    """Train a folder's model from scratch, check it, save it, and return its version.

    The folder is not locked meanwhile, so an erasure or a rollback need not wait. The save obeys
    the first, and is refused after the second.

    Raises:
        UpdateRefusedError: The check objected, and nothing was saved.
    """
    started = time.time()
    with setup_errors_as(ConfigError):
        device = choose_device(updater.device)
    stored, unsaved = load_model(updater.folder, device, updater.index, updater.store)
    old = stored.engine
    new = refitted(old, stored.requested, device)
    check = None
    if not is_untrained(old):
        check = checked_retraining(old, new, "warn" if updater.force else "raise")
    notes = replace(old.notes, fit_id=random_id(), check=check, trial=None, updated_events=0)
    new = replace(new, notes=notes).with_stored_interests().indexed(stored.index_kind)
    # Like an update, it has followed the store up to a point, and must undo no later version.
    unsaved = unsaved.after_training(started, from_scratch=False)
    _, saved = save_model(
        updater.folder,
        stored._replace(engine=new),
        unsaved,
        store=updater.store,
        keep_versions=updater.keep_versions,
    )
    updater.report([f"trained from scratch, and saved as version {saved.version}"])
    return saved.version


def refitted(old: Engine, requested: Config, device: torch.device) -> Engine:
    """Return an engine that has learned all of another's events from scratch, with equal codes.

    The log is not read again from a frame, so each event keeps what tells its repeats.
    """
    started = time.monotonic()
    log = old.interactions.all_learned()
    if is_untrained(old):  # its clock stands at the real time, however old its events are
        log = log.keeping(np.ones(log.histories.event_count, bool))
    settings = resolve(requested, log.shape())
    items = _item_features(old, settings.architecture.title_words)
    users = old.trained.user_features.merged(None, "user_id", log.users)
    users = Features(users.rows, users.columns).fitted()
    attributes = old.rules.attributes
    fit = Fit(settings, log, items, users, old.trained.target_events, device, started, attributes)
    trained, ranking = fit.run(None, None, False, None)
    if trained.record["outcome"] == "interrupted":
        raise KeyboardInterrupt
    if trained.record["outcome"] == "diverged":
        raise diverged(settings.schedule, "the model is unchanged")
    if ranking and old.ranking and np.array_equal(ranking.half_lives, old.ranking.half_lives):
        # A young log has too few examples for some questions. Those keep the weights they had.
        fitted = {when: each for when, each in ranking.weights.items() if each.examples}
        weights = ranking.weights | old.ranking.weights | fitted
        ranking = replace(ranking, weights=weights, departed=old.ranking.departed)
    engine = Engine.of(trained, pruned(log), attributes, ranking)
    return replace(engine, placements=old.placements)


def _item_features(engine: Engine, title_words: bool) -> Features:
    """Return the items' features as the catalogue now has them, with new tokens and scales."""
    items = engine.interactions.items
    attributes = engine.rules.attributes
    known = engine.trained.item_features.merged(None, "item_id", items)
    current = following(known, known, attributes, attributes.rows_of(items))
    return afresh(current, title_words).embedded().fitted()
