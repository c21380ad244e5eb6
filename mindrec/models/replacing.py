"""Checks a model before it takes the place of the one that serves in a folder."""

from pathlib import Path

import torch

from mindrec.engine import Engine
from mindrec.errors import ModelError, warn
from mindrec.notes import Check
from mindrec.storage.database import StoreError
from mindrec.storage.facts import Url
from mindrec.storage.folder import has_model
from mindrec.storage.saving import load_model
from mindrec.storage.versions import contents_of, fit_id_of
from mindrec.training.check import checked_retraining
from mindrec.training.stopping import UNTRAINED


def checked_replacement(
    engine: Engine, folder: Path, store: Url, device: torch.device, on_worse: str
) -> Check | None:
    """Check an engine against the folder's serving version, if that stems from another `fit`.

    Versions of one `fit` differ only by updates, each of which had its own check.

    Returns:
        What the check found, or None if there was nothing to check.

    Raises:
        UpdateRefusedError: There is an objection, and `on_worse` is "raise".
    """
    if on_worse == "ignore" or not has_model(folder):
        return None
    try:
        contents = contents_of(folder)
    except ModelError:
        return None  # the save decides whether a damaged folder may be replaced
    if fit_id_of(contents.version()) == engine.notes.fit_id:
        return None
    if contents.version()["training"].get("outcome") == UNTRAINED:
        return None
    # Training anew is how a damaged version is mended, so an earlier one stands in for it.
    for fields in contents.serving_first():
        version = fields["version"]
        try:
            stored, _ = load_model(folder, device, "exact", store, version)
        except StoreError:
            raise
        except ModelError as error:
            warn(f"the new model can't be checked against version {version}: {error}")
        else:
            return checked_retraining(stored.engine, engine, on_worse)
    return None
