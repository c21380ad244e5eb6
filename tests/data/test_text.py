"""`Config(text_model=)`, with a tiny encoder that knows two words for each topic."""

import copy
import shutil
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
from huggingface_hub import try_to_load_from_cache
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers

from mindrec import Config, ConfigError, DataError, MindrecWarning, Recommender
from mindrec.data import text
from mindrec.data.text import TextEncoder
from mindrec.io.demo import TOPICS

REAL_MODEL = "Xenova/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    words = ["[PAD]", "[UNK]", *TOPICS, *(f"neo{topic}" for topic in TOPICS)]
    vocabulary = {word: code for code, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    meanings = np.eye(len(TOPICS), dtype=np.float32)
    table = np.concatenate([np.ones_like(meanings[:1]), 0 * meanings[:1], meanings, meanings])
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "input_ids"], ["states"])],
        "encoder",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["texts", "tokens"])],
        [helper.make_tensor_value_info("states", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(table, "table")],
    )
    made = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(made, folder / "model.onnx")
    return folder


@pytest.fixture(scope="module")
def reader(fit_small, small, encoder):
    items = small.items[["item_id"]].assign(
        title=small.items["topic"] + " no " + small.items.index.astype(str)
    )
    options = {"item_features": items}
    return fit_small(dim=16, epochs=8, batch_size=256, text_model=encoder, options=options)


@pytest.fixture
def launch():
    """Items whose titles share no word with any other."""
    titles = [f"neo{topic}" for topic in TOPICS]
    return pd.DataFrame({"item_id": 1000 + np.arange(len(TOPICS)), "title": titles})


@pytest.fixture
def embedded(monkeypatch):
    """The texts that an encoder is run on, in a process that has opened none yet."""
    texts = []
    run = TextEncoder._run
    monkeypatch.setattr(
        TextEncoder, "_run", lambda self, some: texts.extend(some) or run(self, some)
    )
    text._encoder.cache_clear()
    return texts


def test_padding_does_not_change_a_vector(encoder):
    vectors = TextEncoder(str(encoder)).encode([TOPICS[0], f"{TOPICS[1]} {TOPICS[1]} other"])
    np.testing.assert_allclose(vectors, np.eye(len(TOPICS))[:2])


def test_an_item_is_placed_by_what_its_title_means(reader, small, launch):
    model = copy.copy(reader).set_items(launch)
    nearest = model.similar_items(launch["item_id"], k=1)["item_id"]
    topics = small.items.set_index("item_id")["topic"].reindex(nearest)
    assert (topics.to_numpy() == TOPICS).sum() >= 10  # chance gives 1


def test_each_text_is_embedded_once_and_kept(reader, launch, embedded, tmp_path):
    reader.save(tmp_path)
    model = Recommender.load(tmp_path).set_items(launch)
    model.similar_items([1000])
    model.set_items(pd.DataFrame({"item_id": [1], "title": ["renamed"]})).update().save(tmp_path)
    text._encoder.cache_clear()
    Recommender.load(tmp_path).update().similar_items([1000])
    assert sorted(embedded) == sorted([*launch["title"], "renamed"])


def test_a_lost_encoder_is_named_and_stops_no_list(reader, encoder, launch, embedded, tmp_path):
    model = copy.copy(reader).set_items(launch)
    shutil.move(encoder, tmp_path / "away")
    try:
        with pytest.warns(MindrecWarning, match="without the text_model.*no such folder"):
            assert len(model.recommend([1], when="live")) == 10
        with pytest.raises(ConfigError, match="can't be opened"):
            model.update()
    finally:
        shutil.move(tmp_path / "away", encoder)


def test_what_is_missing_for_a_fit_is_named(small, encoder, embedded, monkeypatch):
    model = Recommender(Config(text_model=encoder))
    with pytest.raises(DataError, match="text_model needs item_features with a title"):
        model.fit(small.events)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ConfigError, match=r"\[text\] extra"):
        model.fit(small.events, item_features=small.items)


def test_a_real_encoder_knows_synonyms():
    files = ("tokenizer.json", "onnx/model.onnx")
    if not all(isinstance(try_to_load_from_cache(REAL_MODEL, file), str) for file in files):
        pytest.skip(f"needs {REAL_MODEL} in the Hugging Face cache")
    sofa, couch, drill = TextEncoder(REAL_MODEL).encode(["red sofa", "crimson couch", "a drill"])
    assert sofa @ couch > 0.6 > 0.3 > sofa @ drill
