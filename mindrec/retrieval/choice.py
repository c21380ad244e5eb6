"""Chooses and builds the index that serves a catalogue."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mindrec.errors import ConfigError
from mindrec.retrieval.faiss_index import FaissIndex, import_faiss
from mindrec.retrieval.index import ExactIndex, Index

log = logging.getLogger(__name__)

INDEXES = ("auto", "exact", "faiss", "ivf")
APPROXIMATE_FROM_ITEMS = 50_000


def build_index(
    kind: str, vectors: Tensor, sample_interests: Callable[[], Tensor], saved: Any = None
) -> Index:
    """Build an index of the item vectors, and log which kind it is.

    Args:
        kind: One of `INDEXES`. "auto" is flat faiss for a small catalogue, and IVF for a large one.
        vectors: `[items, dim]`, on the device that will search.
        sample_interests: Returns real users' interests, on which a new IVF index is calibrated.
        saved: A buffer with an IVF index of these same vectors, to use in place of a new one.
    """
    is_large = len(vectors) >= APPROXIMATE_FROM_ITEMS
    place = "GPU" if vectors.is_cuda else "CPU"
    if kind == "exact":
        log.info("index: exact search with torch on the %s", place)
        return ExactIndex(vectors)
    if reason := _why_not_faiss(kind, vectors):
        level = logging.WARNING if is_large or vectors.is_cuda else logging.INFO
        log.log(level, "index: exact search with torch on the %s, because %s", place, reason)
        return ExactIndex(vectors)
    if kind == "faiss" or (kind == "auto" and not is_large):
        log.info("index: faiss flat on the %s", place)
        return FaissIndex.flat(vectors)
    log.info("index: faiss IVF on the %s", place)
    if saved:
        return FaissIndex.from_bytes(saved, vectors)
    return FaissIndex.ivf(vectors, sample_interests())


def _why_not_faiss(kind: str, vectors: Tensor) -> str | None:
    """Return why faiss can't search these vectors, or None if it can.

    Raises:
        ConfigError: faiss was asked for by name, for a model on the CPU, and is missing.
    """
    if kind == "auto" and sys.platform == "darwin":
        return "on macOS, pip's faiss and torch each bring an OpenMP runtime, and the two clash"
    try:
        faiss = import_faiss()
    except ConfigError as error:
        if kind == "auto" or vectors.is_cuda:
            return str(error)
        raise
    if vectors.is_cuda and not faiss.get_num_gpus():
        return (
            "this faiss has no GPU support: install mindrec's gpu extra in place of its cpu extra"
        )
    return None
