"""The shortcuts that `fit` takes on a large log, here switched on for small ones."""

import logging
import signal
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from mindrec import Config, MindrecWarning, Recommender, TrainingError
from mindrec.config import LogShape, defaults, resolve
from mindrec.data.features import Features
from mindrec.data.sequences import Sequences
from mindrec.nn.network import Network
from mindrec.training import fitting, loop, optimizer, ranking_fit, updating, warm_start
from tests.training.test_fit import assert_same

CONFIG = Config(dim=16, epochs=2, window=12, batch_size=512, encoder_layers=0)


@pytest.fixture(autouse=True)
def shortcuts(monkeypatch):
    monkeypatch.setattr(defaults, "MIN_SHORTCUT_EVENTS", 1)


@pytest.mark.parametrize("max_events", [10**6, 3000])
def test_items_start_beside_those_that_they_are_clicked_with(max_events, monkeypatch):
    """Users click in one of six groups of ten items, and once anywhere. Item 60 has no click."""
    monkeypatch.setattr(warm_start, "MAX_EVENTS", max_events)
    rng = np.random.default_rng(0)
    clicks = 10 * rng.integers(6, size=(600, 1)) + rng.integers(10, size=(600, 8))
    clicks[:, -1] = rng.integers(60, size=600)
    architecture, schedule = resolve(Config(dim=8, epochs=1), LogShape(600, 60, 4800))
    network = Network(architecture, Features(61), Features(600))
    table = network.items.ids.weight.detach()
    unclicked = table[60].clone()
    warm_start.start_from_co_occurrence(network, Sequences.from_table(clicks), schedule)
    nearest = (table[:60] @ table[:60].T).topk(10).indices
    assert (nearest // 10 == torch.arange(60)[:, None] // 10).all()
    assert table[60].equal(unclicked)


@pytest.mark.parametrize(
    ("schedule", "rare_cosine"),
    [({"epochs": 2}, 1.0), ({"epochs": 6}, 0.0), ({"time_budget": 60}, 0.0)],
)
def test_only_a_short_run_starts_rare_items_from_their_few_pairs(schedule, rare_cosine):
    """Items 2n and 2n + 1 have the same neighbours. From 200 on, each has a single click."""
    rng = np.random.default_rng(0)
    common = 4 * rng.integers(50, size=(20_000, 1)) + rng.integers(4, size=(20_000, 4))
    rare = np.arange(200, 240)[:, None]
    companions = 4 * (rare // 2 - 100) + np.arange(3)
    clicks = np.vstack([common, np.hstack([rare, companions])])
    settings = resolve(Config(dim=64, **schedule), LogShape(len(clicks), 240, clicks.size))
    torch.manual_seed(0)
    network = Network(settings.architecture, Features(240), Features(len(clicks)))
    warm_start.start_from_co_occurrence(network, Sequences.from_table(clicks), settings.schedule)
    table = network.eval().items.table()
    cosines = (table[::2] * table[1::2]).sum(dim=1)
    assert cosines[:100].mean() > 0.6
    assert cosines[100:].mean().item() == pytest.approx(rare_cosine, abs=0.2)


def test_a_longer_run_trains_on_every_event_from_the_start(grocer, monkeypatch):
    started_from = []
    start = fitting.start_from_co_occurrence

    def watched(network, histories, schedule):
        started_from.append((histories.times.max(), schedule.epochs))
        start(network, histories, schedule)

    monkeypatch.setattr(fitting, "start_from_co_occurrence", watched)
    Recommender(replace(CONFIG, epochs=4)).fit(grocer.events)
    (own_newest, own_epochs), (second_newest, second_epochs) = started_from
    assert second_newest < grocer.events["timestamp"].quantile(0.95).value < own_newest
    assert (own_epochs, second_epochs) == (4, 1)


def test_without_the_warm_start_a_log_trains_as_a_small_one_does(small, monkeypatch):
    shape = LogShape(10_000, 5000, 100_000)
    epochs = [resolve(Config(warm_start=on), shape).schedule.epochs for on in (True, False)]
    assert epochs == [7, 14]
    switched_off = Recommender(replace(CONFIG, warm_start=False)).fit(small.events)
    monkeypatch.setattr(defaults, "MIN_SHORTCUT_EVENTS", 10**9)
    assert switched_off.engine.table.equal(Recommender(CONFIG).fit(small.events).engine.table)


def test_one_network_fits_the_ranking_before_it_learns_the_newest_events(
    grocer, monkeypatch, caplog
):
    """Item 500 is first sold in the newest tenth, to those who buy from the bakery."""
    events = grocer.events
    is_newest = events["timestamp"] > events["timestamp"].quantile(0.92)
    launch = events[is_newest & (events["item_id"] <= 20)].assign(item_id=500)
    fitted_with = []
    fitted_ranking = ranking_fit.RankingSplit.fitted_ranking

    def watched(split, engine, *arguments, **options):
        fitted_with.append(engine)
        return fitted_ranking(split, engine, *arguments, **options)

    monkeypatch.setattr(ranking_fit.RankingSplit, "fitted_ranking", watched)
    with caplog.at_level(logging.INFO, "mindrec"):
        model = Recommender(CONFIG).fit(pd.concat([events, launch]))
    assert "newest events, epoch 1" in caplog.text
    assert "second network" not in caplog.text
    (past,) = fitted_with
    assert past.interactions.newest < launch["timestamp"].min().value
    similar = model.similar_items([500], k=10, candidates=range(1, 121))
    assert (similar["item_id"] <= 20).mean() >= 0.8


def test_a_short_time_budget_fits_the_ranking_on_fewer_examples(grocer, monkeypatch):
    counts = []
    fit_question = ranking_fit.fit_question

    def watched(when, data, *arguments):
        if when.name == "live":
            counts.append(len(data.unseen.pairs))
        return fit_question(when, data, *arguments)

    monkeypatch.setattr(ranking_fit, "fit_question", watched)
    for time_budget in (None, 0.5):
        Recommender(replace(CONFIG, epochs=1, time_budget=time_budget)).fit(grocer.events)
    unhurried, hurried = counts
    assert 0 < hurried < unhurried / 2


def test_ctrl_c_in_the_last_stage_keeps_a_model_that_resumes_to_the_same(
    small, tmp_path, monkeypatch
):
    unbroken = Recommender(CONFIG).fit(small.events)
    options = {"checkpoint": tmp_path / "run.pt", "resume": True}
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.warns(MindrecWarning, match="interrupted"):
        in_last_stage(patch, lambda _: signal.raise_signal(signal.SIGINT))
        assert len(Recommender(CONFIG).fit(small.events, **options).recommend([1])) == 10
    signal.signal(signal.SIGINT, previous)
    assert_same(Recommender(CONFIG).fit(small.events, **options), unbroken)


def test_a_nan_in_the_last_stage_keeps_the_weights_of_the_first(small, monkeypatch):
    in_last_stage(monkeypatch, lambda self: self.parameters[0].data.fill_(np.nan))
    model = Recommender(CONFIG)
    with pytest.raises(TrainingError, match="are kept"):
        model.fit(small.events)
    assert model.engine.table.isfinite().all()


def test_training_uses_no_more_threads_than_the_cpu_quota(monkeypatch):
    monkeypatch.setattr(loop, "cpu_count", lambda: 2)
    before = torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        with loop.training_state(torch.device("cpu")):
            assert torch.get_num_threads() == 2
        assert torch.get_num_threads() == 8
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("is_set_by_user", "expected"), [(False, 2), (True, 4)])
def test_training_leaves_busy_cores_to_other_processes(is_set_by_user, expected, monkeypatch):
    monkeypatch.setattr(loop, "cpu_count", lambda: 4)
    monkeypatch.setattr(loop.psutil.Process, "cpu_affinity", lambda _: [0, 1, 2, 3], raising=False)
    monkeypatch.setattr(loop.psutil, "cpu_percent", lambda *_, **__: [100, 60, 40, 5, 100, 100])
    if not is_set_by_user:
        monkeypatch.delenv("OMP_NUM_THREADS")
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        with loop.training_state(torch.device("cpu")):
            assert torch.get_num_threads() == expected
    finally:
        torch.set_num_threads(before)


def in_last_stage(monkeypatch, action):
    """Call `action(optimizer)` in place of each step on the newest events."""

    def trainer(*arguments, **options):
        monkeypatch.setattr(optimizer.Optimizer, "step", lambda self, _: action(self))
        return loop.Trainer(*arguments, **options)

    monkeypatch.setattr(updating, "Trainer", trainer)
