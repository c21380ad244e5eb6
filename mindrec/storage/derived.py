"""What a version keeps only so that loading need not work it out again from its other files."""

from dataclasses import replace

import numpy as np
import torch

from mindrec.data.features import Encoded, Features
from mindrec.data.flattening import Arrays, flattened
from mindrec.data.ids import Vocabulary
from mindrec.engine import Engine

DERIVED = "derived.safetensors"


def derived_arrays(engine: Engine, user_features: Features) -> Arrays:
    """Returns those arrays. `user_features` has a row for every user."""
    log = engine.interactions
    arrays = {"vectors": engine.table.cpu().numpy(), **log.users.to_stored("users")}
    arrays |= flattened(engine.trained.item_features.encoded, "item_features")
    arrays |= flattened(user_features.encoded, "user_features")
    arrays |= log.summaries()
    if engine.ranking is not None and engine.activity is not None:
        arrays["neighbour_sums"] = engine.ranking.neighbour_sums
        arrays |= engine.activity.to_stored()
    return arrays


def stored_users(arrays: Arrays) -> Vocabulary | None:
    """Returns the users' ids, if the arrays have them."""
    return Vocabulary.from_stored("users", arrays) if "users" in arrays else None


def stored_vectors(arrays: Arrays, device: torch.device) -> torch.Tensor | None:
    """Returns the items' vectors, if the arrays have them."""
    return torch.from_numpy(arrays["vectors"]).to(device) if arrays else None


def with_encoding(features: Features, side: str, arrays: Arrays) -> Features:
    """Returns the "item" or "user" features with their stored encoding, if there is one."""
    features = replace(features)
    if arrays:
        parts: list[np.ndarray] = [arrays[f"{side}_features.{name}"] for name in Encoded._fields]
        vars(features)["encoded"] = Encoded(*parts)
    return features


def with_counts(engine: Engine, arrays: Arrays) -> Engine:
    """Returns the engine with the ranking's stored counts, if there are any."""
    if not arrays or engine.ranking is None or engine.activity is None:
        return engine
    vars(engine.ranking)["neighbour_sums"] = arrays["neighbour_sums"]
    return replace(engine, activity=engine.activity.with_stored(arrays))
