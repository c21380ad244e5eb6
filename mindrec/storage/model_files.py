"""Turns a model into the files of a version and of the snapshot of facts, and back."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
import safetensors.torch
import torch

from mindrec.config import Config, Settings
from mindrec.data.attributes import Attributes
from mindrec.data.clock import LONG_AGO, Clock
from mindrec.data.erasures import Erasure, Erasures, Key
from mindrec.data.features import Features
from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import TABLES, Expired, Interactions
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine, TrainedNetwork
from mindrec.nn.extractors import require_registered
from mindrec.nn.network import Network
from mindrec.notes import Notes
from mindrec.ranking.weights import Ranking
from mindrec.retrieval.faiss_index import FaissIndex
from mindrec.storage.folder import Manifest, Writer
from mindrec.stored_interests import StoredInterests

ATTRIBUTES = "attributes.parquet"
ERASURES = "erasures.parquet"
LINKS = "links.parquet"
INDEX = "index.faiss"
# Marks a table whose ids are written as text, and of which the whole numbers stand for integers.
_HOLDS_NUMBERS = b"holds_numbers"
_EVENT_COLUMNS = ("items", "times", "kinds", "marks", "id_hashes")
_ERASURE_SCHEMA = pa.schema(
    dict.fromkeys(("salt", "fingerprint", "digest", "time"), pa.string())
    | {"erased_at": pa.float64()}
)


class Stored(NamedTuple):
    """An engine, with the config and the kind of index that its user asked for."""

    engine: Engine
    requested: Config
    index_kind: str


# Writing.


def version_fields(stored: Stored) -> Manifest:
    """Returns what the manifest says about a model."""
    engine = stored.engine
    interactions = engine.interactions
    return {
        "config": asdict(engine.trained.settings.as_config()),
        "requested": asdict(stored.requested),
        "index": stored.index_kind,
        "catalogue": interactions.catalogue_size,
        "clock": list(interactions.clock[:4]),
        "local_time": interactions.clock.is_local,
        "expired": list(interactions.expired),
        "newest": interactions.newest if interactions.has_times else None,
        "events": int(interactions.histories.event_count),
        "kinds": list(interactions.kinds),
        "learned_kinds": engine.trained.network.kinds,
        "target_events": list(engine.trained.target_events),
        "negative_events": list(interactions.negative_kinds),
        "ranking": engine.ranking and engine.ranking.to_stored()[0],
        "training": engine.trained.record,
        "notes": engine.notes.to_json(),
    }


def version_writers(engine: Engine) -> dict[str, Writer]:
    """Returns a writer for each file of a version."""
    interactions = engine.interactions
    writers: dict[str, Writer] = {}
    for name in TABLES:
        events = getattr(interactions, name)
        if events is not None:
            writers[f"{name}.parquet"] = _parquet(_events_table(events))
    if interactions.links is not None:
        writers[LINKS] = _parquet(_events_table(interactions.links))

    schema = {}
    for side, ids, features in (
        ("item", interactions.items, engine.trained.item_features),
        ("user", interactions.users, engine.trained.user_features),
    ):
        columns = features.merged(None, f"{side}_id", ids).columns
        writers[f"{side}s.parquet"] = _parquet(_table(f"{side}_id", ids, columns))
        schema[side] = {"tokens": features.tokens, "scales": list(features.scales.items())}
    writers["features.json"] = lambda path: path.write_text(json.dumps(schema))

    weights = engine.trained.network.state_dict()
    writers["weights.safetensors"] = _tensors(
        {name: tensor.cpu().numpy() for name, tensor in weights.items()}
    )
    if engine.stored_interests is not None:
        interests = engine.stored_interests.of_accounts(interactions.users.accounts())
        writers["interests.safetensors"] = _tensors({"interests": interests})
    if engine.ranking is not None:
        writers["ranking.safetensors"] = _tensors(engine.ranking.to_stored()[1])
    index = engine.index
    if isinstance(index, FaissIndex) and index.is_ivf:
        writers[INDEX] = lambda path: path.write_bytes(index.serialized().data)
    return writers


def snapshot_writers(attributes: Attributes, erasures: Erasures) -> dict[str, Writer]:
    """Returns a writer for each file of the snapshot."""
    writers = {ATTRIBUTES: _parquet(_table("item_id", attributes.items, attributes.columns))}
    if erasures:
        rows = [
            {"digest": digest, **key._asdict(), **each._asdict(), "time": json.dumps(each.time)}
            for key, digest, each in erasures
        ]
        writers[ERASURES] = _parquet(pa.Table.from_pylist(rows, _ERASURE_SCHEMA))
    return writers


def _parquet(table: pa.Table) -> Writer:
    return lambda path: pq.write_table(table, path)


def _tensors(arrays: dict[str, np.ndarray]) -> Writer:
    # Not save_file, which makes a file that only its owner can read.
    return lambda path: path.write_bytes(safetensors.numpy.save(arrays))


def _table(key: str, vocabulary: Vocabulary, columns: dict[str, pa.Array]) -> pa.Table:
    ids = vocabulary.to_arrow()
    is_mixed = vocabulary.holds_numbers and ids.type == pa.string()
    return pa.table({key: ids, **columns}, metadata={_HOLDS_NUMBERS: b""} if is_mixed else None)


def _events_table(events: Sequences) -> pa.Table:
    return pa.table(
        {
            name: pa.LargeListArray.from_arrays(events.offsets, column)
            for name, column in zip(_EVENT_COLUMNS, events.columns, strict=True)
            if column is not None
        }
    )


# Reading.


def read_version(
    fields: Manifest,
    files: Mapping[str, bytes],
    attributes: Attributes,
    erasures: Erasures,
    device: torch.device,
) -> Stored:
    """Builds a version's engine, which searches exactly until it is `indexed`.

    The version must already obey the `erasures`.
    """
    require_registered(fields["config"]["extractor"])
    architecture, schedule = Settings.of(Config(**fields["config"]))
    schema = json.loads(files["features.json"])
    items, item_features = _read_side(files["items.parquet"], schema["item"])
    users, user_features = _read_side(files["users.parquet"], schema["user"])
    item_features = item_features.take(np.arange(fields["catalogue"]))
    item_features = replace(item_features, words=architecture.title_words)
    event_tables: dict[str, Any] = {
        name: read_events(files[f"{name}.parquet"])
        for name in (*TABLES, "links")
        if f"{name}.parquet" in files
    }
    interactions = Interactions(
        users,
        items,
        catalogue_size=fields["catalogue"],
        clock=clock_of(fields),
        kinds=tuple(fields["kinds"]),
        newest=LONG_AGO if fields["newest"] is None else fields["newest"],
        negative_kinds=tuple(fields["negative_events"]),
        expired=Expired(*fields["expired"]),
        erasures=erasures,
        **event_tables,
    )

    # Building a network draws random weights, which must not move the caller's random state.
    with torch.random.fork_rng([]):
        network = Network(architecture, item_features, user_features, fields["learned_kinds"])
    network.load_weights(safetensors.torch.load(files["weights.safetensors"]))
    targets = tuple(fields["target_events"])
    trained = TrainedNetwork(
        network.to(device), schedule, item_features, user_features, targets, fields["training"]
    )
    ranking = None
    if fields["ranking"]:
        arrays = safetensors.numpy.load(files["ranking.safetensors"])
        ranking = Ranking.from_stored(fields["ranking"], arrays)

    engine = Engine.of(trained, interactions, attributes, ranking)
    engine = replace(engine, notes=Notes.from_json(fields["notes"]))
    if "interests.safetensors" in files:
        interests = safetensors.numpy.load(files["interests.safetensors"])["interests"]
        engine = replace(engine, stored_interests=StoredInterests.of(users, interests))
    return Stored(engine, Config(**fields["requested"]), fields["index"])


def clock_of(fields: Manifest) -> Clock:
    """Returns a version's clock."""
    clock = Clock(*fields["clock"])._replace(is_local=fields["local_time"])
    return clock if fields["newest"] is None else clock.recognising(fields["newest"])


def read_attributes(content: bytes) -> Attributes:
    """Reads the snapshot's attributes."""
    return Attributes(*_read_columns(content))


def read_erasures(content: bytes) -> Erasures:
    """Reads the snapshot's erasures."""
    return Erasures.of_rows(
        (
            Key(row["salt"], row["fingerprint"]),
            row["digest"],
            Erasure(json.loads(row["time"]), row["erased_at"]),
        )
        for row in read_table(content).to_pylist()
    )


def read_ids(content: bytes, key: str) -> Vocabulary:
    """Reads only the ids of a table of users or items."""
    return _ids_of(read_table(content, [key]))


def _ids_of(table: pa.Table) -> Vocabulary:
    if _HOLDS_NUMBERS in (table.schema.metadata or {}):
        return Vocabulary.of_texts(table.column(0).combine_chunks())
    return Vocabulary(table.column(0).to_numpy())


def read_table(content: bytes, columns: list[str] | None = None) -> pa.Table:
    """Reads a Parquet file from memory."""
    return pq.ParquetFile(pa.BufferReader(content)).read(columns)


def _read_columns(content: bytes) -> tuple[Vocabulary, dict[str, pa.Array]]:
    table = read_table(content)
    columns = {name: table[name].combine_chunks() for name in table.column_names[1:]}
    return _ids_of(table), columns


def _read_side(content: bytes, schema: dict[str, Any]) -> tuple[Vocabulary, Features]:
    ids, columns = _read_columns(content)
    return ids, Features(len(ids), columns, schema["tokens"], dict(schema["scales"]))


def read_events(content: bytes) -> Sequences:
    """Reads a table that has a row of events, impressions or links for each user."""
    table = read_table(content)
    lists = {name: table[name].combine_chunks() for name in table.column_names}
    columns = {name: column.flatten().to_numpy() for name, column in lists.items()}
    return Sequences.from_lengths(lengths=lists["items"].value_lengths().to_numpy(), **columns)
