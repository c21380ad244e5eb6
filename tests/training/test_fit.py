import os
import signal

import numpy as np
import pandas as pd
import pytest
import torch

import mindrec
from mindrec import Config, ConfigError, DataError, MindrecWarning, ModelError, Recommender, TrainingError
from mindrec.training import loop, optimizer


def weights(model):
    return model._fitted.network.state_dict()


def assert_same(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)


@pytest.fixture
def at_step(monkeypatch):
    """Call `action(optimizer)` after the given step of each later run."""

    def arrange(step, action):
        original = optimizer.Optimizer.step

        def stepped(self, rate):
            original(self, rate)
            if self.steps == step:
                action(self)

        monkeypatch.setattr(optimizer.Optimizer, "step", stepped)

    return arrange


def test_a_seed_repeats_a_run_and_leaves_the_callers_random_state(fit_small):
    before = torch.get_rng_state()
    first = fit_small(encoder_layers=1, negatives=32)
    assert torch.get_rng_state().equal(before)
    assert_same(first, fit_small(encoder_layers=1, negatives=32))
    assert not fit_small(encoder_layers=1, negatives=32, seed=1)._fitted.table.equal(first._fitted.table)


@pytest.mark.parametrize("preset", ["default", "paper", "comirec-dr", "comirec-sa"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_preset_learns(preset, device, fit_small, small):
    train, test = mindrec.split(small.events)
    model = fit_small(train, preset=preset, device=device, epochs=8)
    assert model.learning_curve["loss"].iloc[1] < model.learning_curve["loss"].iloc[0]
    found, popular = (
        mindrec.evaluate(each, test)["recall@50"].mean() for each in (model, mindrec.Popular().fit(train))
    )
    assert found > 1.3 * popular


def test_held_out_events_leave_the_weights_alone(fit_small, small):
    changed = small.events.copy()
    changed.loc[mindrec.split(changed)[1].targets.index, "item_id"] = 9999
    assert_same(*(fit_small(mindrec.split(events)[0]) for events in (small.events, changed)))


def test_a_given_validation_set_is_not_trained_on(fit_small, small):
    train, valid = mindrec.split(small.events)
    other = mindrec.Holdout(valid.history, valid.targets.assign(item_id=1))
    assert_same(*(fit_small(train, epochs=1, options={"valid": holdout}) for holdout in (valid, other)))


def test_early_stopping_keeps_the_best_epoch(fit_small, monkeypatch):
    scores, tables = iter([0.1, 0.3, 0.2, 0.2, 0.9]), []
    monkeypatch.setattr(
        loop.Validation, "score", lambda _, network: tables.append(network.items.table()) or next(scores)
    )
    model = fit_small(epochs=9, patience=2, options={"item_features": None})
    assert len(model.learning_curve) == 4
    assert model._fitted.table.equal(tables[1])


def test_the_schedule_stretches_to_the_time_budget(fit_small, monkeypatch, at_step):
    clock, rates, step = [0.0], [], optimizer.Optimizer.step

    def one_second(self, rate):
        clock[0] += 1
        rates.append(rate)
        step(self, rate)

    monkeypatch.setattr(loop.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(optimizer.Optimizer, "step", one_second)
    fit_small(epochs=None, patience=99, time_budget=100)
    assert 90 < clock[0] <= 100
    assert rates[-1] < max(rates) / 4


@pytest.mark.parametrize("sparse", [False, True])
def test_ctrl_c_keeps_a_model_and_resuming_equals_an_unbroken_run(sparse, fit_small, tmp_path, at_step, monkeypatch):
    monkeypatch.setattr(optimizer, "SPARSE_FROM_ROWS", 1 if sparse else 10**9)
    monkeypatch.setattr(optimizer, "AVERAGED_WEIGHTS_PER_STEP", 1000)
    unbroken, options = fit_small(epochs=3), {"checkpoint": tmp_path / "run.pt", "resume": True}
    at_step(14, lambda _: os.kill(os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.warns(MindrecWarning, match="interrupted"):
        stopped = fit_small(epochs=3, options=options)
    signal.signal(signal.SIGINT, previous)
    assert len(stopped.learning_curve) == 1
    assert len(stopped.recommend([1])) == 10
    assert_same(fit_small(epochs=3, options=options), unbroken)


def test_another_runs_checkpoint_and_a_damaged_one_are_refused(fit_small, small, tmp_path):
    path = tmp_path / "run.pt"
    options = {"checkpoint": path, "resume": True}
    fit_small(options=options)
    with pytest.raises(ConfigError, match="differs in epochs"):
        fit_small(epochs=3, options=options)
    with pytest.raises(ConfigError, match="differs in data"):
        fit_small(small.events[1:], options=options)
    content = bytearray(path.read_bytes())
    content[len(content) // 3 : len(content) // 3 + 300] = b"x" * 300
    path.write_bytes(content)
    with pytest.raises(ModelError, match="damaged"):
        fit_small(options=options)


def test_a_nan_loss_stops_with_advice_and_keeps_good_weights(small, at_step):
    at_step(14, lambda updater: updater.parameters[0].data.fill_(torch.nan))
    model = Recommender(Config(dim=8, epochs=5, batch_size=256), device="cpu")
    with pytest.raises(TrainingError, match=r"learning rate.*epoch 1 are kept"):
        model.fit(small.events)
    assert np.isfinite(model.recommend([1])["score"]).sum() == 10


@pytest.mark.parametrize(("users", "items", "listed"), [([1, 1, 1], [5, 6, 7], 3), ([1, 1, 2, 2], [5, 5, 5, 5], 1)])
def test_one_user_or_one_item_works(users, items, listed):
    model = Recommender(Config(epochs=1)).fit(pd.DataFrame({"user_id": users, "item_id": items}))
    assert len(model.recommend([1], exclude_seen=False)) == listed
    assert model.recommend([1]).empty


def test_single_clicks_say_what_is_needed():
    with pytest.raises(DataError, match="at least two"):
        Recommender().fit(pd.DataFrame({"user_id": [1, 2], "item_id": [5, 6]}))


def test_a_run_that_cannot_fit_is_refused(small):
    with pytest.raises(ConfigError, match=r"GiB.*lower dim"):
        Recommender(Config(dim=2048, interests=64, batch_size=1_000_000)).fit(small.events)


@pytest.mark.parametrize(
    "settings",
    [
        {"dim": 0},
        {"dim": 10**9},
        {"dim": 8.5},
        {"dim": True},
        {"interests": None},
        {"dropout": float("nan")},
        {"extractor": "b2"},
        {"residual": 1},
        {"dims": 8},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        Config.preset("default", **settings)


def test_only_auto_falls_back_to_the_cpu():
    with pytest.raises(ConfigError, match="cuda:63"):
        Recommender(device="cuda:63")


def test_defaults_follow_the_shape_of_the_log(fit_small, small):
    clicks = fit_small(epochs=1).config
    baskets = fit_small(pd.concat([small.events, small.events[::9]]).assign(timestamp=1), epochs=1).config
    assert (clicks.horizon, clicks.mask_seen) == (1, True)
    assert (baskets.horizon, baskets.mask_seen) == (200, False)
