"""Training an existing network on the events that it has not learned yet."""

import math
import time
from dataclasses import replace

import numpy as np
import torch

from mindrec.data.features import Features
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import LEARNED, Sequences
from mindrec.engine import TrainedNetwork
from mindrec.training.co_clicks import move_towards_co_clicks
from mindrec.training.growing import grown
from mindrec.training.job import TrainingJob
from mindrec.training.loop import Trainer, diverged, training_state
from mindrec.training.placement import (
    finish_network,
    learned_counts,
    reset_unclicked_ids,
)
from mindrec.training.stopping import Budget, Progress, Stopping

MAX_EPOCHS = 3
# An update takes fewer epochs where they would pass over more than this share of the log. The
# same histories come up night after night, and the network would overfit them.
MAX_WORK = 0.3
UPDATE_RATE = 0.5  # the learning rate, as a share of that of `fit`
REPLAYED = 1.0  # the clicks of random users that are mixed in, for each click of the active users


def updated(
    old: TrainedNetwork,
    interactions: Interactions,
    items: Features,
    users: Features,
    epochs: int | None,
) -> TrainedNetwork:
    """Return a copy of `old` that has been trained on the unlearned events.

    The work grows with the number of new events, not with the size of the log.
    """
    with training_state(old.network.device):
        trained = with_new_items(old, interactions, items, users)
        outcome = train_on_new_events(trained, interactions, epochs).outcome
        if outcome == "interrupted":
            raise KeyboardInterrupt
        if outcome == "diverged":
            raise diverged(old.schedule, "the model is unchanged")
        finish_network(trained.network, interactions.all_learned())
    return trained


def with_new_items(
    old: TrainedNetwork, interactions: Interactions, items: Features, users: Features
) -> TrainedNetwork:
    """Return a copy of `old` in which new and rare items are placed by the unlearned events."""
    torch.default_generator.manual_seed(old.schedule.seed)
    clicks = learned_counts(interactions)
    network = grown(old.network, items, users, len(interactions.kinds), clicks)
    reset_unclicked_ids(network, clicks)
    move_towards_co_clicks(network, interactions)
    return old._replace(network=network, item_features=items, user_features=users)


def train_on_new_events(
    trained: TrainedNetwork,
    interactions: Interactions,
    epochs: int | None = None,
    *,
    seconds: float = math.inf,
    name: str = "training",
) -> Progress:
    """Train the network in place on the unlearned events, for at most `seconds`."""
    old = trained.schedule
    histories = _training_histories(interactions.histories, trained.network.users.reach, old.seed)
    if histories.lengths.max(initial=0) < 2:
        return Progress(outcome="finished")
    log_size = len(interactions.histories.items)
    affordable = int(MAX_WORK * log_size / len(histories.items))
    schedule = replace(
        old,
        epochs=epochs or max(1, min(affordable, MAX_EPOCHS)),
        time_budget=seconds,
        learning_rate=old.learning_rate * UPDATE_RATE,
        # With one seed, every update would draw the same negatives.
        seed=(old.seed + log_size) % 2**32,
    )
    job = TrainingJob(
        trained.settings._replace(schedule=schedule),
        trained.item_features,
        trained.user_features,
        len(interactions.kinds),
        interactions.kind_codes(trained.target_events),
        histories,
        interactions.all_learned().counts,
    )
    budget = Budget(schedule, time.monotonic())
    step = job.shared_out().start(trained.network)
    return Trainer(step, budget, Stopping(schedule.epochs), name=name).run()


def _training_histories(histories: Sequences, reach: int, seed: int) -> Sequences:
    """Return the new events with the `reach` events before them, and random users' histories.

    Replaying the random users keeps the network from forgetting what it had learned.
    """
    is_new = ~histories.marked(LEARNED)
    kept = np.zeros(len(histories), np.int64)
    np.maximum.at(kept, histories.rows()[is_new], histories.ages()[is_new] + 1 + reach)
    kept = np.minimum(kept, histories.lengths)
    if is_new.any():
        shuffled = np.random.default_rng([seed, len(histories.items)]).permutation(len(kept))
        count = 1 + np.searchsorted(histories.lengths[shuffled].cumsum(), REPLAYED * kept.sum())
        replayed = shuffled[:count]
        kept[replayed] = histories.lengths[replayed]
    return histories.take(np.arange(len(kept)), last=kept)
