"""A new model replaces the serving one only if it passes the check."""

import copy
from dataclasses import replace

import pandas as pd
import pytest

import mindrec
from mindrec import Recommender, UpdateRefusedError
from mindrec.data.batch import Events
from mindrec.data.events import as_events
from mindrec.evaluation import report
from mindrec.training.check import checked_retraining

pytestmark = pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")


def check(serving, events, **settings):
    model = Recommender(replace(serving.config, **settings)).fit(events)
    table = Events.of_frame(as_events(events))
    return checked_retraining(serving.engine, model.engine, table, "raise")


def test_a_window_of_the_log_passes_though_the_serving_model_has_learned_it(grocer, grocer_model):
    events = grocer.events
    newest = events[events["timestamp"] > events["timestamp"].quantile(0.4)]
    # The newest events first, so that no code is the same in the two models.
    result = check(grocer_model, newest[::-1], seed=1)
    assert result["verdict"] == "passed"
    assert result["users"] > 150


def test_a_network_that_learned_nothing_is_refused(grocer, grocer_model):
    with pytest.raises(UpdateRefusedError, match="the new model was refused: returning users"):
        check(grocer_model, grocer.events, epochs=1, learning_rate=1e-9, warm_start=False)


def test_a_log_without_its_times_is_refused(grocer, grocer_model):
    with pytest.raises(UpdateRefusedError, match="its log has no times"):
        check(grocer_model, grocer.events.drop(columns="timestamp"), epochs=1)


def test_a_flood_is_found_among_the_events_that_are_new(grocer, grocer_model):
    times = pd.date_range(grocer.events["timestamp"].max(), periods=600, freq="s")
    crawl = pd.DataFrame({"user_id": 666, "item_id": [*range(1, 101)] * 6, "timestamp": times})
    events = Events.of_frame(as_events(pd.concat([grocer.events, crawl.assign(event="view")])))
    with pytest.raises(UpdateRefusedError, match="one user has 600 of the 600 new events"):
        checked_retraining(grocer_model.engine, grocer_model.engine, events, "raise")


@pytest.mark.parametrize(
    ("shift", "cause", "flags", "verdict"),
    [
        (0, "events, and the serving version has learned", ["--force", "--resume"], "worse"),
        (1000, "only 0 of the serving version's 140 items", ["--start-afresh"], "not checked"),
    ],
)
def test_train_refuses_a_cut_off_log_or_another_catalogue_until_told(
    cli, grocer, grocer_model, tmp_path, monkeypatch, shift, cause, flags, verdict
):
    monkeypatch.setattr(report, "render_report", lambda *_: "")
    folder = tmp_path / "shop"
    copy.copy(grocer_model).save(folder)
    events = grocer.events.query("user_id <= 15")
    events.assign(item_id=events["item_id"] + shift).to_csv(tmp_path / "log.csv", index=False)
    train = ["train", "--data", tmp_path / "log.csv", "--out", folder]
    train += ["--split", "none", "--epochs", 1, "--dim", 8]

    status, _, err = cli(*train)
    assert (status, len(mindrec.versions(folder))) == (3, 1)
    assert cause in err
    assert cli(*train, *flags)[0] == 0
    assert mindrec.versions(folder).query("serving")["check"].item().startswith(verdict)
