"""Which index serves a catalogue."""

import logging
from collections.abc import Callable

from torch import Tensor

from mindrec.errors import ConfigError
from mindrec.retrieval.faiss_index import FaissIndex, import_faiss
from mindrec.retrieval.index import ExactIndex, Index

log = logging.getLogger(__name__)

INDEXES = ("auto", "exact", "faiss", "ivf")
APPROXIMATE_FROM_ITEMS = 50_000


def build_index(
    kind: str, vectors: Tensor, sample_interests: Callable[[], Tensor], saved: bytes | None = None
) -> Index:
    """`saved` is an IVF index of these same vectors."""
    if kind == "auto":
        kind = "ivf" if len(vectors) >= APPROXIMATE_FROM_ITEMS else "exact"
        try:
            if kind == "ivf":
                import_faiss()
        except ConfigError as error:
            log.warning("searching %d items exactly, which is slow, because %s", len(vectors), error)
            kind = "exact"
    if kind == "faiss":
        return FaissIndex.flat(vectors)
    if kind == "ivf":
        return FaissIndex.from_bytes(saved, vectors) if saved else FaissIndex.ivf(vectors, sample_interests())
    log.info("index: exact search with torch on the %s", "GPU" if vectors.is_cuda else "CPU")
    return ExactIndex(vectors)
