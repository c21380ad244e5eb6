"""What a model folder holds, in format version 1."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch

from mindrec.config import Config
from mindrec.data.clicklog import ClickLog
from mindrec.data.features import Features
from mindrec.data.ids import Vocabulary
from mindrec.data.sequences import Sequences
from mindrec.fitted import Fitted
from mindrec.nn.network import Network
from mindrec.retrieval.faiss_index import FaissIndex
from mindrec.storage.folder import read_folder, write_folder


def save_model(folder: Path, model: Fitted, log: ClickLog, requested: Config, index: str) -> None:
    sides = {"item": (log.items, model.item_features), "user": (log.users, model.user_features)}
    schema = {
        side: {"tokens": features.tokens, "scales": list(features.scales.items())}
        for side, (_, features) in sides.items()
    }
    clicks = pa.LargeListArray.from_arrays(log.histories.offsets, log.histories.items)
    weights = {name: tensor.cpu() for name, tensor in model.network.state_dict().items()}
    writers: dict[str, Any] = {
        # Not save_file, which makes a file that only its owner can read.
        "weights.safetensors": lambda path: path.write_bytes(safetensors.torch.save(weights)),
        "items.parquet": lambda path: pq.write_table(_table("item_id", *sides["item"]), path),
        "users.parquet": lambda path: pq.write_table(_table("user_id", *sides["user"]), path),
        "histories.parquet": lambda path: pq.write_table(pa.table({"clicks": clicks, "learned": log.learned}), path),
        "features.json": lambda path: path.write_text(json.dumps(schema)),
    }
    if model.stored_interests is not None:
        interests = {"interests": model.stored_interests.cpu()}
        writers["interests.safetensors"] = lambda path: path.write_bytes(safetensors.torch.save(interests))
    if isinstance(searcher := model.index, FaissIndex) and searcher.is_ivf:
        writers["index.faiss"] = lambda path: path.write_bytes(searcher.serialized().data)
    settings = {"config": asdict(model.network.config), "requested": asdict(requested), "index": index}
    write_folder(folder, {**settings, "catalogue": log.catalogue, "training": model.training}, writers)


def load_model(folder: Path, device: torch.device, index: str | None) -> tuple[Fitted, ClickLog, Config, str]:
    manifest, files = read_folder(folder)
    schema = json.loads(files["features.json"])
    items, item_features = _side(files["items.parquet"], schema["item"])
    users, user_features = _side(files["users.parquet"], schema["user"])
    item_features = item_features.take(np.arange(manifest["catalogue"]))
    histories = pq.read_table(pa.BufferReader(files["histories.parquet"]))
    clicks = histories["clicks"].combine_chunks()
    sequences = Sequences.from_lengths(clicks.flatten().to_numpy(), clicks.value_lengths().to_numpy())
    log = ClickLog(users, items, sequences, histories["learned"].to_numpy(), manifest["catalogue"])
    with torch.random.fork_rng([]):
        network = Network(Config(**manifest["config"]), item_features, user_features)
    network.load_state_dict(safetensors.torch.load(files.pop("weights.safetensors")))
    index = index or manifest["index"]
    model = Fitted(network.to(device), item_features, user_features, manifest["training"])
    if "interests.safetensors" in files:
        model.stored_interests = safetensors.torch.load(files["interests.safetensors"])["interests"].to(device)
    model.build_index(index, log, files.get("index.faiss"))
    return model, log, Config(**manifest["requested"]), index


def _table(key: str, vocabulary: Vocabulary, features: Features) -> pa.Table:
    ids = pa.array(vocabulary.ids, pa.int64() if vocabulary.is_integer else pa.string())
    return pa.table({key: ids, **features.merged(None, key, vocabulary).columns})


def _side(content: bytes, schema: dict[str, Any]) -> tuple[Vocabulary, Features]:
    table = pq.read_table(pa.BufferReader(content))
    columns = {name: table[name].combine_chunks() for name in table.column_names[1:]}
    features = Features(len(table), columns, schema["tokens"], dict(schema["scales"]))
    return Vocabulary(table.column(0).to_numpy()), features
