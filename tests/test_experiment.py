import signal
from dataclasses import replace

import pandas as pd
import pytest

import mindrec
from mindrec import (
    Config,
    ConfigError,
    DataError,
    Recommender,
    TrainingError,
    experiment,
    expiry,
    run_experiment,
)
from mindrec.evaluation import report
from mindrec.models import recommender
from mindrec.models.baselines import tuning
from mindrec.training.step import TrainingStep
from tests.storage.helpers import places_that_hold

QUICK = Config(dim=8, epochs=2, window=8, batch_size=512)

pytestmark = pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")


@pytest.fixture(autouse=True)
def no_slow_extras(monkeypatch):
    monkeypatch.setattr(report, "render_report", lambda *_: "a report")
    monkeypatch.setattr(tuning, "MIN_USERS", 10**6)


@pytest.fixture
def untimed(small):
    return small.events.drop(columns="timestamp")


@pytest.fixture
def stop_in(monkeypatch):
    """Break a run in the second epoch of its first or second training, or in its comparison."""
    step = TrainingStep.step
    trainings = []

    def arrange(stage, how):
        def breaking(self, batch, number, rate):
            if self not in trainings:
                trainings.append(self)
            loss = step(self, batch, number, rate)
            is_the_stage = len(trainings) == {"fit": 1, "refit": 2}.get(stage)
            if is_the_stage and number == self.batches.steps + 1:
                if how == "diverge":
                    return loss * float("nan")
                signal.raise_signal(how)
            return loss

        monkeypatch.setattr(TrainingStep, "step", breaking)
        if stage == "comparison":
            monkeypatch.setattr(experiment.Assessment, "of", lambda *_: signal.raise_signal(how))

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield arrange
    signal.signal(signal.SIGINT, before)


def contents(folder):
    return {
        path.name: path.read_bytes()
        for path in folder.iterdir()
        if not path.name.startswith("checkpoint")
    }


@pytest.mark.parametrize(
    ("stage", "how", "error"),
    [
        ("fit", signal.SIGINT, KeyboardInterrupt),
        ("fit", signal.SIGTERM, SystemExit),
        ("fit", "diverge", TrainingError),
        ("refit", signal.SIGINT, KeyboardInterrupt),
        ("refit", "diverge", TrainingError),
        ("comparison", signal.SIGINT, KeyboardInterrupt),
    ],
)
def test_a_broken_run_leaves_the_earlier_model_and_its_own_checkpoint(
    untimed, saved, stop_in, stage, how, error
):
    before = contents(saved)
    stop_in(stage, how)
    with pytest.raises(error):
        run_experiment(untimed, QUICK, out=saved, refit=True)
    assert contents(saved) == before
    assert (saved / "checkpoint.pt").exists()


def test_the_best_so_far_is_saved_where_there_was_no_model(untimed, tmp_path, stop_in):
    stop_in("fit", signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        run_experiment(untimed, QUICK, out=tmp_path)
    assert len(Recommender.load(tmp_path).engine.interactions.histories.items) == len(untimed)


def test_an_interrupted_refit_resumes_to_the_same_model(untimed, saved, stop_in, caplog):
    stop_in("refit", signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        run_experiment(untimed, QUICK, out=saved, refit=True)
    with pytest.raises(ConfigError, match="from a run that differs in seed"):
        run_experiment(untimed, replace(QUICK, seed=1), out=saved, resume=True)
    with caplog.at_level("INFO", "mindrec"):
        run_experiment(untimed, QUICK, out=saved, refit=True, on_worse="ignore")
    assert caplog.text.count("resuming at step") == 2
    whole = run_experiment(untimed, QUICK, refit=True).model
    assert Recommender.load(saved).engine.table.equal(whole.engine.table)
    assert list(saved.glob("checkpoint*")) == []


def test_the_checkpoint_of_another_run_does_not_hold_up_a_new_one(untimed, tmp_path, caplog):
    quick = replace(QUICK, epochs=1)
    Recommender(quick).fit(untimed[:500], checkpoint=tmp_path / "checkpoint.pt")
    model = run_experiment(untimed, quick, out=tmp_path, by=None).model
    assert "starting over" in caplog.text
    assert model.engine.table.equal(Recommender(quick).fit(untimed).engine.table)


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("by", ["last", "user"])
def test_the_model_knows_every_event_once(small, untimed, timed, by):
    events = small.events if timed else untimed
    doubled = pd.concat([events, events.groupby("user_id").tail(1)])
    interactions = run_experiment(
        doubled, replace(QUICK, epochs=1), by=by, exclude_seen=False
    ).model.engine.interactions
    assert len(interactions.histories.items) == interactions.learned.sum() == len(doubled)


def test_a_large_holdout_is_learned_by_a_refit(untimed):
    result = run_experiment(untimed, QUICK, by="user", fraction=0.5)
    assert result.model.engine.table.equal(
        Recommender(result.model.config).fit(untimed).engine.table
    )


@pytest.mark.parametrize("most_singles", [5, 50_000])
def test_no_visitors_held_out_event_is_lost(small, monkeypatch, most_singles):
    monkeypatch.setattr(expiry, "MAX_SINGLES", most_singles)
    monkeypatch.setattr(expiry, "_horizon", lambda log: log.newest)
    pairs = small.events.groupby("user_id").head(2)[:40]
    guests = pairs.assign(visitor_id="c" + pairs["user_id"].astype(str), user_id=None)
    events = pd.concat([small.events, guests])
    model = run_experiment(events, replace(QUICK, epochs=1)).model
    assert model.engine.interactions.learned.sum() == len(events)
    model.recommend(visitors=guests["visitor_id"].unique(), on_unknown="raise")


def test_forget_reaches_the_tested_model(untimed, tmp_path):
    events = untimed.assign(user_id=untimed["user_id"].astype(str).replace("7", "o'brien"))
    run_experiment(events, replace(QUICK, epochs=1), out=tmp_path)
    Recommender.load(tmp_path).forget(["o'brien"]).save(tmp_path)
    assert not places_that_hold("o'brien", tmp_path)
    assert len(Recommender.load(tmp_path, version="tested").engine.interactions.users) == 119


def test_a_refit_has_the_settings_that_were_scored(untimed, monkeypatch):
    resolve = recommender.resolve

    def by_size(config, shape):
        return resolve(
            replace(config, window=config.window or 4 + (shape.events == len(untimed))), shape
        )

    monkeypatch.setattr(recommender, "resolve", by_size)
    model = run_experiment(untimed, replace(QUICK, window=None), refit=True).model
    assert model.config.window == 4
    assert model.engine.interactions.learned.sum() == len(untimed)


def test_each_fold_has_a_model_that_has_not_seen_its_period(small):
    result = run_experiment(small, QUICK, folds=2)
    assert [fold["evaluation"]["trained_targets"] for fold in result.summary["folds"]] == [0, 0]
    assert result.verdict.startswith("Over 2 cuts, mindrec")


def test_the_saved_model_remembers_how_the_log_was_read(small_csv, tmp_path):
    data = mindrec.read_dataset(small_csv, where="item_id>3")
    run_experiment(data, QUICK, out=tmp_path / "model")
    assert (
        Recommender.load(tmp_path / "model").engine.notes.reading
        == data.events.attrs["reading"]["options"]
    )


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"k": 0}, ConfigError, "k must"),
        ({"resume": True}, ConfigError, "needs out"),
        ({"by": None, "folds": 2}, ConfigError, "need a split"),
        ({"lists": {"popular": pd.DataFrame()}}, ConfigError, "give the lists another"),
        (
            {"lists": {"live": pd.DataFrame({"user_id": ["x"], "item_id": [1]})}},
            DataError,
            "user ids",
        ),
    ],
)
def test_bad_options_are_refused_before_training(untimed, monkeypatch, options, error, cause):
    monkeypatch.delattr(TrainingStep, "step")
    with pytest.raises(error, match=cause):
        run_experiment(untimed, QUICK, **options)
