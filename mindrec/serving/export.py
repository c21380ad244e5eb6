"""Writes the files that serve a model with onnxruntime and faiss alone."""

import copy
import json
import logging
import tempfile
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

from mindrec.data.ids import Vocabulary
from mindrec.engine import Engine
from mindrec.errors import ModelError, needing_extra
from mindrec.nn.tower import Clicks, UserTower
from mindrec.retrieval.faiss_index import FaissIndex, import_faiss
from mindrec.system import publish, require_writable, setup_errors_as

EXPORTED = {
    "user_tower.onnx",
    "user_tower.onnx.data",
    "items.parquet",
    "profiles.parquet",
    "kinds.json",
    "index.faiss",
}
# An ONNX file holds at most 2 GB. Near that, the weights go into a file of their own.
_ONNX_FILE_LIMIT = 2**31 - 2**28


class _ExportedTower(nn.Module):
    """The user tower with the item vectors built in, so that its input is a table of integers.

    `clicks` is `[batch, length]`. It holds rows of items.parquet, oldest first, padded on the left
    with -1. An event of kind `n`, counted from 1 in kinds.json, is `row + n * items`. A bare row
    is an event of no stated kind.
    """

    table: Tensor

    def __init__(self, tower: UserTower, table: Tensor) -> None:
        super().__init__()
        self.tower = copy.deepcopy(tower).cpu()
        self.register_buffer("table", table)

    def forward(self, clicks: Tensor, profile: Tensor | None = None) -> Tensor:
        # Padding first and then cutting gives the rest of the graph one fixed length.
        window = self.tower.window
        clicks = nn.functional.pad(clicks, (window, 0), value=-1)[:, -window:]
        codes = clicks.clamp_min(0)
        items = len(self.table)
        vectors = nn.functional.embedding(codes % items, self.table)
        profile = torch.zeros_like(vectors[:, 0]) if profile is None else profile
        lengths = (clicks >= 0).sum(dim=1)
        return self.tower(Clicks(vectors, codes // items), lengths, profile).searchable()


def export(engine: Engine, folder: Path) -> list[str]:
    """Write a model's files into `folder`, replacing an earlier export, and return their names.

    Raises:
        ConfigError: The onnx extra or faiss is not installed.
        ModelError: The folder can't be written, or holds something other than an export.
    """
    with needing_extra("onnx"):
        import onnxscript  # noqa: F401
    import_faiss()
    with setup_errors_as(ModelError):
        require_writable(folder)
    present = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
    if present and "user_tower.onnx" not in present:
        raise ModelError(
            f"{folder} holds other files than an earlier export: choose an empty or new folder"
        )
    network = engine.trained.network
    interactions = engine.interactions
    # An export is for a CPU, and the faiss at hand may have no GPU support.
    table = engine.table.cpu()
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as name:
        scratch = Path(name)
        has_profiles = not network.profiles.is_empty
        tower = _ExportedTower(network.users, table).eval()
        _write_tower(tower, has_profiles, scratch / "user_tower.onnx")
        item_ids = Vocabulary(interactions.items.ids[: interactions.catalogue_size])
        _write_vectors("item_id", item_ids, table, scratch / "items.parquet")
        if has_profiles:
            accounts = interactions.users.accounts()
            user_ids = Vocabulary(interactions.users.ids_of(accounts))
            profiles = network.profiles.of_users(accounts)
            _write_vectors("user_id", user_ids, profiles, scratch / "profiles.parquet")
        if network.kinds:
            (scratch / "kinds.json").write_text(json.dumps(interactions.kinds[: network.kinds]))
        index = engine.index if isinstance(engine.index, FaissIndex) else FaissIndex.flat(table)
        (scratch / "index.faiss").write_bytes(index.serialized().data)
        # The tower is published first: it marks the folder as an export, should this be cut off.
        written = sorted((path.name for path in scratch.iterdir()), reverse=True)
        for file in written:
            publish(scratch / file, folder / file)
    for stale in EXPORTED - set(written):
        (folder / stale).unlink(missing_ok=True)
    return written


def _write_tower(tower: _ExportedTower, has_profiles: bool, path: Path) -> None:
    batch = torch.export.Dim("batch")
    # The exporter takes an example size of 1 to be fixed.
    inputs = {"clicks": torch.zeros(2, 3, dtype=torch.int64)}
    shapes = {"clicks": {0: batch, 1: torch.export.Dim("length")}}
    if has_profiles:
        inputs["profile"] = torch.zeros(2, tower.table.shape[1])
        shapes["profile"] = {0: batch}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter's remarks on its own internals
        torch.onnx.export(
            tower,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["interests"],
            dynamic_shapes=shapes,
            dynamo=True,
            external_data=tower.table.nbytes > _ONNX_FILE_LIMIT,
            verbose=False,
        )


def _write_vectors(key: str, ids: Vocabulary, vectors: Tensor, path: Path) -> None:
    column = pa.FixedSizeListArray.from_arrays(vectors.cpu().numpy().ravel(), vectors.shape[1])
    pq.write_table(pa.table({key: ids.to_arrow(), "vector": column}), path)
