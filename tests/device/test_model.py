"""A model's whole life on the pretend GPU. Its answers must be those that the CPU gives."""

import copy
import inspect
import textwrap

import faiss
import numpy as np
import pandas as pd
import pytest
import torch

import mindrec
from mindrec import Config, Recommender
from mindrec.nn.band import Band
from mindrec.nn.embeddings import FeatureEmbedding
from mindrec.retrieval import faiss_index
from mindrec.retrieval.index import ExactIndex
from mindrec.serving import export
from mindrec.training import optimizer
from mindrec.training.batches import NegativeSampler
from tests.device.pretend import DeviceError, is_on_gpu, pretend_gpu

TINY = {"dim": 8, "epochs": 1, "window": 6, "batch_size": 2048}
USERS = [1, 2, 3, 4]
NOW = pd.Timestamp("2024-04-10")
# Since the fit, item 900 has been bought, and item 901 has only been described.
TODAY = pd.DataFrame(
    {"user_id": [*range(1, 21), 777], "item_id": 900, "timestamp": NOW, "event": "purchase"}
)
DESCRIBED = pd.DataFrame({"item_id": [900, 901], "aisle": "dairy", "price": 3.0})
SHOWN = pd.DataFrame({"user_id": USERS, "item_id": 61, "timestamp": NOW - pd.Timedelta("1h")})
PAIRS = pd.DataFrame({"user_id": [1, 2, 30, 777], "item_id": [5, 900, 901, 7]})
PROFILE = pd.DataFrame({"user_id": [555], "plan": "paid"})

TIMED_QUESTIONS = {
    "one user": lambda model, when: model.recommend([1], when=when),
    "users": lambda model, when: model.recommend([*USERS, 777], k=150, when=when),
    "history": lambda model, when: model.recommend(history=[3, 900, 25], when=when),
    "context": lambda model, when: model.recommend([2], context=[8], when=when, offset=2),
    "profile": lambda model, when: model.recommend([555], user_features=PROFILE, when=when),
    "filter": lambda model, when: model.recommend(USERS, where="aisle=dairy", when=when),
    "candidates": lambda model, when: model.recommend(USERS, candidates=[1, 50, 900], when=when),
    "rules": lambda model, when: model.recommend(
        USERS,
        value="price",
        max_per={"aisle": 3},
        exclude=[7],
        max_shown=1,
        exclude_seen="14d",
        when=when,
    ),
    "boost": lambda model, when: model.recommend(USERS, boost={"aisle=fish": 2}, when=when),
    "diversity": lambda model, when: model.recommend(USERS, diversity=0.5, when=when),
    "explain": lambda model, when: model.explain(USERS, k=3, when=when, exclude_seen=False),
    "shelves": lambda model, when: model.shelves(USERS, k=3, when=when),
    "score": lambda model, when: model.score(PAIRS, when=when),
    "audience": lambda model, when: model.audience([5, 900], k=5, when=when),
}
OTHER_QUESTIONS = {
    "interests": lambda model: model.interests(USERS),
    "similar_items": lambda model: model.similar_items([5, 900, 901], k=3),
    "boosted similar_items": lambda model: model.similar_items([5], boost={"aisle=fish": 2}),
    "item_vectors": lambda model: model.item_vectors([5, 900]),
    "user_vectors": lambda model: model.user_vectors(USERS),
}

# Some questions name users and items that the network has not learned, on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")


@pytest.fixture(scope="module")
def on_gpu(grocer):
    """A model that was fitted on the GPU and has had today's news. Don't change it."""
    items = pd.concat([grocer.items, pd.DataFrame({"item_id": [141], "aisle": "fish"})])
    items["price"] = 1.0 + items["item_id"] % 7
    users = pd.DataFrame({"user_id": range(1, 201), "plan": ["free", "paid"] * 100})
    with pretend_gpu():
        model = Recommender(Config(**TINY, encoder_layers=1), device="cuda")
        model.fit(grocer.events, None, items, users, target_events="purchase")
        return model.remember(TODAY, impressions=SHOWN).set_items(DESCRIBED)


@pytest.fixture(scope="module")
def folder(on_gpu, tmp_path_factory):
    path = tmp_path_factory.mktemp("gpu") / "model"
    with pretend_gpu():
        on_gpu.save(path)
    return path


@pytest.fixture(scope="module")
def on_cpu(folder):
    return Recommender.load(folder, device="cpu")


def events_of_users(users):
    events = pd.DataFrame({"user_id": users, "item_id": np.array(users) - 30, "event": "purchase"})
    return events.assign(timestamp=NOW + pd.Timedelta("1h"))


def assert_same(found, expected):
    assert len(found)
    pd.testing.assert_frame_equal(found, expected, atol=1e-3)


@pytest.mark.parametrize("when", ["vectors", "now", "live", "later"])
@pytest.mark.parametrize("name", TIMED_QUESTIONS)
def test_a_timed_question(name, when, on_gpu, on_cpu):
    with pretend_gpu():
        found = TIMED_QUESTIONS[name](on_gpu, when)
    assert_same(found, TIMED_QUESTIONS[name](on_cpu, when))


@pytest.mark.parametrize("name", OTHER_QUESTIONS)
def test_another_question(name, on_gpu, on_cpu):
    with pretend_gpu():
        found = OTHER_QUESTIONS[name](on_gpu)
    assert_same(found, OTHER_QUESTIONS[name](on_cpu))


@pytest.mark.parametrize("index", ["exact", "faiss", "ivf"])
def test_a_loaded_model_is_on_the_gpu_and_lists_new_items(index, folder, gpu):
    model = Recommender.load(folder, device="cuda", index=index)
    assert is_on_gpu(model.engine.table)
    assert len(model.recommend(USERS, when="vectors")) == 40
    assert bool(gpu.depths) == (index != "exact")
    assert {900, 901} <= set(model.recommend([30], k=150, when="live")["item_id"])


def test_an_update_is_checked_and_learns_the_new_item(on_gpu, gpu, caplog, tmp_path):
    later = events_of_users(range(101, 161))
    model = copy.copy(on_gpu)
    with caplog.at_level("INFO", "mindrec"):
        model.update(later, user_features=PROFILE, epochs=1, on_worse="warn")
    assert "check: passed" in caplog.text
    assert is_on_gpu(model.engine.table)
    model.forget([2]).save(tmp_path)
    assert 900 in model.recommend([30], k=150, when="now")["item_id"].tolist()
    assert model.recommend([2], on_unknown="ignore")["interest"].isna().all()


def test_exploring_fills_the_lists(on_gpu, gpu):
    assert len(on_gpu.recommend(USERS, when="live", explore=0.5)) == 40


def test_evaluation_and_replay(on_gpu, on_cpu, grocer, gpu):
    # As strangers, since the model has learned these users' targets.
    _, test = mindrec.split(grocer.events.assign(user_id=grocer.events["user_id"] + 10_000))
    assert len(mindrec.evaluate(on_gpu, test.sample(20)))
    later = events_of_users(range(31, 37))
    assert len(mindrec.replay({"gpu": on_gpu, "cpu": on_cpu}, later))


@pytest.mark.parametrize("index", ["exact", "faiss"])
def test_an_export_holds_nothing_of_the_gpu(index, folder, on_cpu, gpu, tmp_path, monkeypatch):
    def run_in_place_of_tracing(tower, inputs, path, **_):  # tests/serving has the slow, real one
        assert not tower(*inputs).is_cuda
        path.touch()

    monkeypatch.setattr(torch.onnx, "export", run_in_place_of_tracing)
    engine = Recommender.load(folder, device="cuda", index=index).engine
    faiss.index_cpu_to_gpu = None  # faiss-cpu has none; `gpu` undoes this
    assert "profiles.parquet" in export.export(engine, tmp_path)
    exported = faiss.read_index(str(tmp_path / "index.faiss"))
    np.testing.assert_allclose(exported.reconstruct_n(), on_cpu.engine.table, atol=1e-6)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("paper", {}),
        ("comirec-dr", {}),
        ("comirec-sa", {}),
        ("default", {"extractor": "b2i"}),
        ("default", {"adaptive_interests": True}),
    ],
)
def test_another_architecture_trains(preset, settings, small, gpu):
    model = Recommender(Config.preset(preset, **TINY, **settings), device="cuda")
    model.fit(small.events[:600].drop(columns="timestamp"))
    assert len(model.explain([1], k=3))


def test_a_catalogue_of_several_blocks_is_searched(on_gpu, on_cpu, monkeypatch):
    monkeypatch.setattr("mindrec.retrieval.index.ITEMS_PER_BLOCK", 16)
    with pretend_gpu():
        found = TIMED_QUESTIONS["filter"](on_gpu, "vectors")
    assert_same(found, TIMED_QUESTIONS["filter"](on_cpu, "vectors"))


def test_the_train_command_writes_its_report(cli, small, gpu, tmp_path):
    small.events[:600].to_csv(tmp_path / "clicks.csv", index=False)
    flags = ["--device", "cuda", "--epochs", 1, "--dim", 8, "--window", 6]
    status, _, err = cli(
        "train", "--data", tmp_path / "clicks.csv", "--out", tmp_path / "m", *flags
    )
    assert status == 0, err
    assert "training on cuda" in err
    assert (tmp_path / "m/report.html").exists()


def test_a_large_table_trains_and_resumes(small, gpu, tmp_path, monkeypatch):
    def fit(**options):
        config = Config(**TINY | {"epochs": 2}, negatives=16)
        events = small.events[:600].drop(columns="timestamp")
        return Recommender(config, device="cuda").fit(events, **options)

    def crash(row):
        if row["epoch"] == 2:
            raise ConnectionError

    monkeypatch.setattr(optimizer, "SPARSE_FROM_ROWS", 1)
    with pytest.raises(ConnectionError):
        fit(checkpoint=tmp_path / "run", on_epoch=crash)
    assert_same(fit(checkpoint=tmp_path / "run", resume=True).recommend([1]), fit().recommend([1]))


@pytest.mark.parametrize(
    ("owner", "method", "right", "wrong"),
    [
        (Band, "_blocks", "0, device=counts.device)", "0)"),
        (FeatureEmbedding, "embed", ".to(self.tokens.device)", ""),
        (ExactIndex, "search", "best.cpu()", "best"),
        (ExactIndex, "_search_all_blocks", ".to(scores.device)", ""),
        (faiss_index.GpuCopy, "search", "if queries.is_cuda:", "if False:"),
        (NegativeSampler, "draw", ", device=start.device", ""),
    ],
)
def test_a_planted_error_is_caught(owner, method, right, wrong, on_gpu, small, gpu, monkeypatch):
    source = textwrap.dedent(inspect.getsource(getattr(owner, method)))
    assert right in source
    changed = {}
    exec(source.replace(right, wrong), vars(inspect.getmodule(owner)), changed)
    monkeypatch.setattr(owner, method, changed[method])
    with pytest.raises(DeviceError):
        for name in ("profile", "filter", "history"):
            TIMED_QUESTIONS[name](on_gpu, "vectors")
        Recommender(Config(**TINY, negatives=16), device="cuda").fit(small.events[:600])
