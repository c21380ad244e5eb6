"""The two-tower network, and batched inference of users' interests."""

import copy
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from mindrec.config import Architecture
from mindrec.data.features import Features
from mindrec.data.sequences import Sequences
from mindrec.errors import ModelError
from mindrec.nn.embeddings import FeatureEmbedding, ItemTower
from mindrec.nn.extractors import Interests
from mindrec.nn.numpy_tower import NumpyTopicTower
from mindrec.nn.topics import TopicTower
from mindrec.nn.tower import Clicks, ExtractorTower, UserTower

HIDDEN_IDS = 0.1  # the share of item ids that training hides; see `ItemTower`
CLICKS_PER_BATCH = 4096  # in inference on a CPU, where a batch should stay in the cache
GPU_CLICKS_PER_BATCH = 65_536  # a GPU needs large batches to outweigh the launch of each kernel
MAX_NUMPY_CLICKS = 4096  # with padding; for more, torch's faster kernels outweigh its fixed costs


class Network(nn.Module):
    """An item tower and a user tower. A score is an item's best dot product with any interest.

    Args:
        architecture: The settings that decide the weights' shapes.
        items: The items' features.
        users: The users' features, from which their profile vectors are made.
        kinds: How many kinds of event there are. Only the "topics" extractor tells them apart.
    """

    def __init__(
        self, architecture: Architecture, items: Features, users: Features, kinds: int = 0
    ) -> None:
        super().__init__()
        by_topic = architecture.extractor == "topics"
        self.architecture = architecture
        self.kinds = kinds if by_topic else 0
        unit_length = architecture.similarity == "cosine"
        self.items = ItemTower(
            items,
            architecture.dim,
            unit_length=unit_length,
            hidden_ids=HIDDEN_IDS if by_topic else 0,
        )
        self.profiles = FeatureEmbedding(users, architecture.dim)
        self.users: UserTower = (
            TopicTower(architecture, kinds) if by_topic else ExtractorTower(architecture)
        )

    @property
    def device(self) -> torch.device:
        return self.items.ids.weight.device

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Take saved weights without a copy. Raise a `ModelError` if an extractor has changed."""
        try:
            self.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise ModelError(
                f"the saved weights don't fit the extractor {self.architecture.extractor!r} as it "
                f"is defined now: {' '.join(str(error).split())}"
            ) from error

    def with_profiles_of(self, rows: np.ndarray) -> "Network":
        """Return a network that shares the towers, and holds only these users' features."""
        network = copy.deepcopy(self, {id(self.items): self.items, id(self.users): self.users})
        network.profiles.keep_rows(rows)
        return network


def reading_order(tower: UserTower, histories: Sequences) -> np.ndarray | None:
    """Return the order in which a tower reads the events, or None if it is their stored order.

    The events of a basket share a time, and their order in the file must not matter. They are
    sorted by a hash of the item codes, which favours no group of items.
    """
    if not tower.architecture.unordered_baskets or histories.times is None:
        return None
    tied = histories.tied()
    if not tied.any():
        return None
    hashes = histories.items.astype(np.uint32) * np.uint32(2_654_435_761) >> np.uint32(1)
    # One integer sorts by basket, then by the 31-bit hash, then by the 7-bit kind of event.
    keys = ((~tied).cumsum() << 38) + (hashes.astype(np.int64) << 7)
    return np.argsort(keys if histories.kinds is None else keys + histories.kinds, kind="stable")


def as_read(tower: UserTower, histories: Sequences) -> Sequences:
    """Return the items and kinds of the histories, in `reading_order`."""
    order = reading_order(tower, histories)
    ordered = Sequences(histories.items, histories.offsets, kinds=histories.kinds)
    return ordered if order is None else ordered.at(order, ordered.offsets)


@torch.inference_mode()
def infer_interests(
    tower: UserTower, table: Tensor, histories: Sequences, profiles: Tensor
) -> Interests:
    """Compute the interests of each history, in batches of similar length to spare padding.

    Args:
        tower: The user tower, in evaluation mode.
        table: The `[items, dim]` item vectors.
        histories: A row of item codes for each user.
        profiles: `[users, dim]`, with zeros for a user who has no features.
    """

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(table.device)

    histories = as_read(tower, histories)
    lengths = np.minimum(histories.lengths, tower.window)
    order = np.argsort(-lengths, kind="stable")
    clicks_per_batch = GPU_CLICKS_PER_BATCH if table.is_cuda else CLICKS_PER_BATCH
    parts = []
    start = 0
    while start < len(order):
        width = max(1, int(lengths[order[start]]))
        # Routing pads every history to the tower's reach, so a very short one is not free.
        cost = max(width, tower.reach // 4)
        rows = order[start : start + max(1, clicks_per_batch // cost)]
        batch = histories.take(rows, width)
        kinds = None if batch.kinds is None else on_device(batch.padded(width, values=batch.kinds))
        clicks = Clicks(torch.embedding(table, on_device(batch.padded(width))), kinds)
        parts.append(tower(clicks, on_device(lengths[rows]), profiles[torch.from_numpy(rows)]))
        start += len(rows)
    if len(order) == 1:
        return parts[0]
    restore = torch.from_numpy(np.argsort(order))
    return Interests(*(torch.cat(pieces)[restore] for pieces in zip(*parts, strict=True)))


class TrainedTower:
    """A user tower whose weights no longer change, run in the fastest way for each request."""

    def __init__(self, tower: UserTower) -> None:
        self._tower = tower
        is_usual = isinstance(tower, TopicTower) and tower.centre.is_cpu
        self._in_numpy = NumpyTopicTower(cast(TopicTower, tower)) if is_usual else None

    def __call__(self, table: Tensor, histories: Sequences, profiles: Tensor) -> Tensor:
        """Return what `infer_interests` does, as `Interests.searchable` vectors."""
        if self._in_numpy is None or len(histories) * self._tower.window > MAX_NUMPY_CLICKS:
            return infer_interests(self._tower, table, histories, profiles).searchable()
        histories = as_read(self._tower, histories)
        return torch.from_numpy(self._in_numpy(table.numpy(), histories, profiles.numpy()))
