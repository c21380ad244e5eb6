"""The two towers."""

import copy

import numpy as np
import torch
from torch import nn

from mindrec.config import Architecture
from mindrec.data.features import Features
from mindrec.nn.embeddings import FeatureEmbedding, ItemTower
from mindrec.nn.topics import TopicTower
from mindrec.nn.tower import ExtractorTower, UserTower

HIDDEN_IDS = 0.1


class Network(nn.Module):
    """An item's score for a user is its best dot product with any active interest."""

    def __init__(self, architecture: Architecture, items: Features, users: Features, kinds: int = 0) -> None:
        """`kinds` counts the kinds of event that the user tower tells apart."""
        super().__init__()
        by_topic = architecture.extractor == "topics"
        self.architecture, self.kinds = architecture, kinds * by_topic
        unit_length = architecture.similarity == "cosine"
        self.items = ItemTower(items, architecture.dim, unit_length=unit_length, hidden_ids=HIDDEN_IDS * by_topic)
        self.profiles = FeatureEmbedding(users, architecture.dim)
        self.users: UserTower = TopicTower(architecture, kinds) if by_topic else ExtractorTower(architecture)

    @property
    def device(self) -> torch.device:
        return self.items.ids.weight.device

    def with_profiles_of(self, rows: np.ndarray) -> "Network":
        """A network that shares the towers, and holds only these users' features."""
        network = copy.deepcopy(self, {id(self.items): self.items, id(self.users): self.users})
        network.profiles.keep_rows(rows)
        return network
