"""A pretrained sentence encoder, run by ONNX Runtime."""

import os
from functools import cache
from itertools import chain
from pathlib import Path
from threading import Lock

import numpy as np
from cachetools import LRUCache

from mindrec.errors import ConfigError, needing_extra

MAX_TOKENS = 128
TEXTS_PER_BATCH = 32
CACHED_TEXTS = 20_000
_TOKENIZER = "tokenizer.json"
_GRAPH = "onnx/model.onnx"


class TextEncoder:
    """Turns texts into unit vectors: the mean of a transformer's outputs over their tokens.

    Args:
        name: A model on the Hugging Face hub, or a folder. It needs `tokenizer.json`, and
            `onnx/model.onnx` or in a folder `model.onnx`.

    Raises:
        ConfigError: The `text` extra is not installed, or the model can't be had or run.
    """

    def __init__(self, name: str) -> None:
        import torch  # the rest of this layer does without it

        self._name = name
        threads = torch.get_num_threads()
        with needing_extra("text"):
            import huggingface_hub  # noqa: F401
            import onnxruntime
            import tokenizers
        try:
            vocabulary, graph = _files_of(name)
            tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
            tokenizer.truncation = tokenizers.Truncation(MAX_TOKENS)
            tokenizer.padding = None
            self._tokenizer = tokenizer.compile()
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # these libraries' errors have no common base
            raise ConfigError(
                f"the text_model {name!r} can't be opened. It must be a folder, or a model on the "
                f"Hugging Face hub, with {_TOKENIZER} and {_GRAPH}: {error}"
            ) from error
        self._known: LRUCache[str, np.ndarray] = LRUCache(CACHED_TEXTS)
        self._lock = Lock()

    def encode(self, texts: list[str]) -> np.ndarray:
        """Returns `[texts, width]`. A text that it has met lately is not run again."""
        with self._lock:
            vectors = {text: self._known[text] for text in texts if text in self._known}
            # Texts of about one length need little padding.
            missing = sorted(set(texts) - vectors.keys(), key=lambda text: (len(text), text))
            for start in range(0, len(missing), TEXTS_PER_BATCH):
                batch = missing[start : start + TEXTS_PER_BATCH]
                encoded = dict(zip(batch, self._run(batch), strict=True))
                vectors |= encoded
                self._known.update(encoded)
        return np.stack([vectors[text] for text in texts])

    def _run(self, texts: list[str]) -> np.ndarray:
        rows = [self._tokenizer.encode(text).ids for text in texts]
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(max(1, lengths.max())) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = list(chain(*rows))
        inputs = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": np.zeros_like(ids),
        }
        try:
            wanted = {each.name: inputs[each.name] for each in self._session.get_inputs()}
            outputs = self._session.run(None, wanted)[0]
        except Exception as error:
            raise ConfigError(
                f"the text_model {self._name!r} can't be run on {', '.join(inputs)}: {error}"
            ) from error
        if outputs.ndim == 3:  # otherwise the graph has pooled its tokens itself
            outputs = (outputs * mask[:, :, None]).sum(axis=1)
        lengths = np.maximum(np.linalg.norm(outputs, axis=1, keepdims=True), 1e-12)
        return (outputs / lengths).astype(np.float32)


def encoder_of(name: str) -> TextEncoder:
    """Returns this process's encoder of that name, which is opened on first use."""
    return _encoder(name, os.getpid())  # a session's threads don't survive a fork


@cache
def _encoder(name: str, process: int) -> TextEncoder:
    return TextEncoder(name)


def _files_of(name: str) -> tuple[str, str]:
    """Returns the paths of a model's tokenizer and graph."""
    folder = Path(name)
    if folder.is_dir():
        graph = folder / _GRAPH if (folder / _GRAPH).exists() else folder / "model.onnx"
        return str(folder / _TOKENIZER), str(graph)
    if folder.is_absolute():
        raise FileNotFoundError("there is no such folder")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def fetched(file: str) -> str:
        # The copy at hand comes first: a newer one would not match the vectors that are kept.
        cached = try_to_load_from_cache(name, file)
        return cached if isinstance(cached, str) else hf_hub_download(name, file)

    return fetched(_TOKENIZER), fetched(_GRAPH)
