"""Turns a model into the files of a version and of the snapshot of facts, and back."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from mindrec.config import Config, Settings
from mindrec.data.attributes import Attributes
from mindrec.data.clock import LONG_AGO, Clock
from mindrec.data.erasures import Erasure, Erasures, Key
from mindrec.data.features import Features
from mindrec.data.flattening import Arrays
from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import TABLES, Expired, Interactions
from mindrec.data.placements import Placement
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine, TrainedNetwork
from mindrec.nn.extractors import require_registered
from mindrec.nn.network import Network
from mindrec.notes import Notes
from mindrec.ranking.weights import Ranking
from mindrec.retrieval.faiss_index import FaissIndex
from mindrec.storage import derived
from mindrec.storage.folder import Manifest, Writer
from mindrec.storage.mapping import Content, arrays_in, as_safetensors
from mindrec.stored_interests import StoredInterests
from mindrec.version import __version__

ATTRIBUTES = "attributes.parquet"
ERASURES = "erasures.parquet"
PLACEMENTS = "placements.json"
LINKS = "links.parquet"
INDEX = "index.faiss"
INTERESTS = "interests.safetensors"
# The column of the snapshot's attributes that says when each item arrived.
ARRIVED = "mindrec:arrived"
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
        "derived_by": __version__,
    }


def version_writers(engine: Engine) -> dict[str, Writer]:
    """Returns a writer for each file of a version."""
    interactions = engine.interactions
    writers: dict[str, Writer] = {}
    for name in TABLES:
        events = getattr(interactions, name)
        if events is not None:
            writers[f"{name}.safetensors"] = _tensors(events_arrays(events))
    if interactions.links is not None:
        writers[LINKS] = _parquet(_events_table(interactions.links))

    schema = {}
    user_features = engine.trained.user_features.merged(None, "user_id", interactions.users)
    for side, ids, features in (
        ("item", interactions.items, engine.trained.item_features),
        ("user", interactions.users, user_features),
    ):
        columns = features.merged(None, f"{side}_id", ids).columns
        writers[f"{side}s.parquet"] = _parquet(_table(f"{side}_id", ids, columns))
        schema[side] = {"tokens": features.tokens, "scales": list(features.scales.items())}
        schema[side]["churn"] = features.churn
    writers["features.json"] = lambda path: path.write_text(json.dumps(schema))

    weights = engine.trained.network.state_dict()
    writers["weights.safetensors"] = _tensors(
        {name: tensor.cpu().numpy() for name, tensor in weights.items()}
    )
    if engine.stored_interests is not None:
        writers[INTERESTS] = _tensors(engine.stored_interests.to_stored())
    if engine.ranking is not None:
        writers["ranking.safetensors"] = _tensors(engine.ranking.to_stored()[1])
    writers[derived.DERIVED] = _tensors(derived.derived_arrays(engine, user_features))
    index = engine.index
    if isinstance(index, FaissIndex) and index.is_ivf:
        writers[INDEX] = lambda path: path.write_bytes(index.serialized().data)
    return writers


def snapshot_writers(
    attributes: Attributes, erasures: Erasures, placements: Collection[Placement] = ()
) -> dict[str, Writer]:
    """Returns a writer for each file of the snapshot."""
    arrived = {} if attributes.arrived is None else {ARRIVED: pa.array(attributes.arrived)}
    columns = attributes.columns | arrived
    writers = {ATTRIBUTES: _parquet(_table("item_id", attributes.items, columns))}
    if erasures:
        rows = [
            {"digest": digest, **key._asdict(), **each._asdict(), "time": json.dumps(each.time)}
            for key, digest, each in erasures
        ]
        writers[ERASURES] = _parquet(pa.Table.from_pylist(rows, _ERASURE_SCHEMA))
    if placements:
        text = json.dumps(list(map(asdict, placements)))
        writers[PLACEMENTS] = lambda path: path.write_text(text)
    return writers


def _parquet(table: pa.Table) -> Writer:
    return lambda path: pq.write_table(table, path)


def _tensors(arrays: Arrays) -> Writer:
    # Not save_file, which makes a file that only its owner can read.
    return lambda path: path.write_bytes(as_safetensors(arrays))


def _table(key: str, vocabulary: Vocabulary, columns: dict[str, pa.Array]) -> pa.Table:
    ids = vocabulary.to_arrow()
    is_mixed = vocabulary.holds_numbers and ids.type == pa.string()
    return pa.table({key: ids, **columns}, metadata={_HOLDS_NUMBERS: b""} if is_mixed else None)


def events_arrays(events: Sequences) -> Arrays:
    """Returns a table's offsets and the columns that it has, by the names of its fields."""
    columns = zip(_EVENT_COLUMNS, events.columns, strict=True)
    return {"offsets": events.offsets} | {name: each for name, each in columns if each is not None}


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
    files: Mapping[str, Content],
    attributes: Attributes,
    erasures: Erasures,
    device: torch.device,
) -> Stored:
    """Builds a version's engine, which searches exactly until it is `indexed`.

    The version must already obey the `erasures`.
    """
    require_registered(fields["config"]["extractor"])
    architecture, schedule = Settings.of(Config(**fields["config"]))
    schema = json.loads(bytes(files["features.json"]))
    # Another release may count or encode in another way.
    is_current = fields.get("derived_by") == __version__
    known = arrays_in(files[derived.DERIVED]) if is_current else {}
    items, item_features = _read_side(files["items.parquet"], schema["item"])
    users, user_features = _read_side(
        files["users.parquet"], schema["user"], derived.stored_users(known)
    )
    user_features = derived.with_encoding(user_features, "user", known)
    item_features = item_features.take(np.arange(fields["catalogue"]))
    item_features = replace(
        item_features, words=architecture.title_words, text_model=architecture.text_model
    )
    item_features = derived.with_encoding(item_features, "item", known)
    event_tables: dict[str, Any] = {
        name: Sequences(**arrays_in(files[f"{name}.safetensors"]))
        for name in TABLES
        if f"{name}.safetensors" in files
    }
    if LINKS in files:
        event_tables["links"] = read_events(files[LINKS])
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
    ).with_summaries(known)

    # Building a network draws random weights, which must not move the caller's random state.
    with torch.random.fork_rng([]):
        network = Network(architecture, item_features, user_features, fields["learned_kinds"])
    weights = arrays_in(files["weights.safetensors"])
    network.load_weights({name: torch.from_numpy(each) for name, each in weights.items()})
    targets = tuple(fields["target_events"])
    trained = TrainedNetwork(
        network.to(device), schedule, item_features, user_features, targets, fields["training"]
    )
    ranking = None
    if fields["ranking"]:
        ranking = Ranking.from_stored(fields["ranking"], arrays_in(files["ranking.safetensors"]))

    table = derived.stored_vectors(known, device)
    engine = derived.with_counts(
        Engine.of(trained, interactions, attributes, ranking, table), known
    )
    engine = replace(engine, notes=Notes.from_json(fields["notes"]))
    if INTERESTS in files:
        interests = StoredInterests.from_stored(arrays_in(files[INTERESTS]))
        engine = replace(engine, stored_interests=interests)
    return Stored(engine, Config(**fields["requested"]), fields["index"])


def clock_of(fields: Manifest) -> Clock:
    """Returns a version's clock."""
    clock = Clock(*fields["clock"])._replace(is_local=fields["local_time"])
    return clock if fields["newest"] is None else clock.recognising(fields["newest"])


def read_attributes(content: Content) -> Attributes:
    """Reads the snapshot's attributes."""
    items, columns = _read_columns(content)
    arrived = columns.pop(ARRIVED).to_numpy() if ARRIVED in columns else None
    return Attributes(items, columns, arrived)


def read_erasures(content: Content) -> Erasures:
    """Reads the snapshot's erasures."""
    return Erasures.of_rows(
        (
            Key(row["salt"], row["fingerprint"]),
            row["digest"],
            Erasure(json.loads(row["time"]), row["erased_at"]),
        )
        for row in read_table(content).to_pylist()
    )


def read_ids(content: Content, key: str) -> Vocabulary:
    """Reads only the ids of a table of users or items."""
    return _ids_of(read_table(content, [key]))


def _ids_of(table: pa.Table) -> Vocabulary:
    if _HOLDS_NUMBERS in (table.schema.metadata or {}):
        return Vocabulary.of_texts(table.column(0).combine_chunks())
    return Vocabulary(table.column(0).to_numpy())


def read_table(content: Content, columns: list[str] | None = None) -> pa.Table:
    """Reads a Parquet file from memory."""
    return pq.ParquetFile(pa.BufferReader(content)).read(columns)


def _read_columns(content: Content) -> tuple[Vocabulary, dict[str, pa.Array]]:
    table = read_table(content)
    columns = {name: table[name].combine_chunks() for name in table.column_names[1:]}
    return _ids_of(table), columns


def _read_side(
    content: Content, schema: dict[str, Any], ids: Vocabulary | None = None
) -> tuple[Vocabulary, Features]:
    """Reads the users or the items, and their features. Ids that are given are not read again."""
    if ids is None:
        ids, columns = _read_columns(content)
    else:
        table = read_table(content, pq.read_schema(pa.BufferReader(content)).names[1:])
        columns = {name: table[name].combine_chunks() for name in table.column_names}
    scales = dict(schema["scales"])
    return ids, Features(len(ids), columns, schema["tokens"], scales, churn=schema.get("churn", {}))


def read_events(content: Content) -> Sequences:
    """Reads a Parquet table that has a row of links or events for each user."""
    table = read_table(content)
    lists = {name: table[name].combine_chunks() for name in table.column_names}
    columns = {name: column.flatten().to_numpy() for name, column in lists.items()}
    return Sequences.from_lengths(lengths=lists["items"].value_lengths().to_numpy(), **columns)
