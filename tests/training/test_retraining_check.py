"""A new model replaces the serving one only if it passes the check."""

import copy
from dataclasses import replace

import pandas as pd
import pytest

import mindrec
from mindrec import Recommender, UpdateRefusedError
from mindrec.evaluation import report
from mindrec.training.check import checked_retraining

pytestmark = pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")


def check(serving, events, **settings):
    model = Recommender(replace(serving.config, **settings)).fit(events)
    return checked_retraining(serving.engine, model.engine, "raise")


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
    flooded = copy.copy(grocer_model).remember(crawl.assign(event="view"))
    with pytest.raises(UpdateRefusedError, match="one user has 600 of the 600 new events"):
        checked_retraining(grocer_model.engine, flooded.engine, "raise")


def test_save_refuses_a_model_of_an_old_export_also_if_the_serving_version_is_damaged(
    grocer, grocer_model, tmp_path
):
    copy.copy(grocer_model).save(tmp_path)
    times = grocer.events["timestamp"]
    old_export = grocer.events[times < times.max() - pd.Timedelta(days=10)]
    stale = Recommender(replace(grocer_model.config, epochs=1)).fit(old_export)
    with pytest.raises(UpdateRefusedError, match=r"lacks [\d,]+ later events"):
        stale.save(tmp_path)
    assert len(mindrec.versions(tmp_path)) == 1

    first_weights = set(tmp_path.glob("weights-*"))
    click = grocer.events.tail(1).assign(item_id=999)
    Recommender.load(tmp_path).update(click, epochs=1, on_worse="ignore").save(tmp_path)
    (set(tmp_path.glob("weights-*")) - first_weights).pop().write_bytes(b"")
    with pytest.raises(UpdateRefusedError, match="later events"):
        stale.save(tmp_path)
    stale.save(tmp_path, on_worse="warn")
    stale.save(tmp_path)  # it is the one that serves now
    assert mindrec.versions(tmp_path).query("serving")["check"].item().startswith("worse")


@pytest.mark.parametrize(
    ("shift", "cause", "flags", "verdict"),
    [
        (0, "events, and the serving version has learned", ["--force"], "worse"),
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
