"""Vectors for items and for user profiles."""

import numpy as np
import torch
from torch import Tensor, nn

from mindrec.data.features import Encoded, Features
from mindrec.nn.layers import with_length

INITIAL_SPREAD = 0.05  # the standard deviation of a new embedding
LARGE_TABLE_ROWS = 50_000  # around here, an optimiser should update only the rows in a batch


class FeatureEmbedding(nn.Module):
    """Embeds a row of features as the sum of a vector for each column.

    That is a category's embedding, the mean embedding of a list, or a projection of a number. The
    module holds the encoded features of every item or user, so it is called with row numbers.
    """

    tokens: Tensor
    weights: Tensor
    numbers: Tensor

    def __init__(self, features: Features, dim: int) -> None:
        super().__init__()
        self.dim = dim
        for name, array in zip(Encoded._fields, features.encoded, strict=True):
            self.register_buffer(name, torch.from_numpy(array), persistent=False)
        self.categories = self.projection = None
        if self.tokens.shape[1] or features.tokens:
            self.categories = nn.EmbeddingBag(len(features.tokens), dim, mode="sum")
            nn.init.normal_(self.categories.weight, std=INITIAL_SPREAD)
        if self.numbers.shape[1]:
            self.projection = nn.Parameter(torch.randn(self.numbers.shape[1], dim) * INITIAL_SPREAD)
        self.columns = 0 if self.is_empty else len(features.category_columns) + len(features.scales)

    @property
    def is_empty(self) -> bool:
        return self.categories is None and self.projection is None

    def forward(self, rows: Tensor) -> Tensor:
        """Embed stored rows: `[n]` to `[n, dim]`."""
        return self._embed(self.tokens[rows], self.weights[rows], self.numbers[rows])

    def describes(self, rows: Tensor | slice) -> Tensor:
        """Return which rows have any feature."""
        return (self.weights[rows].sum(dim=1) + self.numbers[rows].abs().sum(dim=1)) > 0

    def of_users(self, rows: np.ndarray) -> Tensor:
        """Embed stored rows, with zeros for -1 and for users who came after training."""
        profiles = self.numbers.new_zeros(len(rows), self.dim)
        if self.is_empty:
            return profiles
        (known,) = ((rows >= 0) & (rows < self.tokens.shape[0])).nonzero()
        if len(known):
            profiles[known] = self(torch.from_numpy(rows[known]))
        return profiles

    def keep_rows(self, rows: np.ndarray) -> None:
        """Drop the stored features of all other rows, in place."""
        for name in Encoded._fields:
            setattr(self, name, getattr(self, name)[rows])

    def embed(self, encoded: Encoded) -> Tensor:
        """Embed features that arrive with a query."""
        return self._embed(*(torch.from_numpy(array).to(self.tokens.device) for array in encoded))

    def _embed(self, tokens: Tensor, weights: Tensor, numbers: Tensor) -> Tensor:
        total = numbers.new_zeros(len(numbers), self.dim)
        if self.categories is not None and tokens.shape[1]:
            total = total + self.categories(tokens.long(), per_sample_weights=weights)
        if self.projection is not None:
            total = total + numbers @ self.projection
        return total


class ItemTower(nn.Module):
    """Embeds items. An item has one vector, whether it is a click, a label or in the index.

    The vector is the sum of the embeddings of its id and its features, normalised or averaged.
    Outside training it is multiplied by the item's entry in `lengths`. That is 1, except for items
    without clicks, which are shortened so that they don't crowd out the others.

    Args:
        features: A row for each item.
        dim: The width of a vector.
        unit_length: Normalise the sum, for cosine scores. Otherwise it is averaged.
        hidden_ids: The share of ids that training hides, among items that have features, so that
            features alone can place a new item.
    """

    lengths: Tensor

    def __init__(
        self, features: Features, dim: int, *, unit_length: bool, hidden_ids: float
    ) -> None:
        super().__init__()
        self.unit_length = unit_length
        self.hidden_ids = hidden_ids
        # A large table starts with less noise: its rows are seldom updated, so noise would linger.
        spread = INITIAL_SPREAD / (1 + min(9, (features.rows / 20_000) ** 2))
        self.ids = nn.Embedding.from_pretrained(
            torch.randn(features.rows, dim).mul_(spread), freeze=False
        )
        self.features = FeatureEmbedding(features, dim)
        self.register_buffer("lengths", torch.ones(features.rows))

    def forward(self, items: Tensor) -> Tensor:
        """Embed item codes: `[n]` to `[n, dim]`."""
        vectors = self.ids(items)
        if not self.features.is_empty:
            if self.training and self.hidden_ids:
                drawn = torch.rand(len(items), device=items.device) < self.hidden_ids
                hidden = drawn & self.features.describes(items)
                vectors = vectors * ~hidden[:, None]
            vectors = vectors + self.features(items)
        if self.unit_length:
            vectors = with_length(vectors, vectors.new_ones(()))
        else:
            vectors = vectors / (1 + self.features.columns)
        return vectors if self.training else vectors * self.lengths[items, None]

    @torch.no_grad()
    def table(self) -> Tensor:
        """Return the `[items, dim]` vectors of all items."""
        table = torch.empty_like(self.ids.weight)
        for items in torch.arange(len(table), device=table.device).split(65_536):
            table[items] = self(items)
        return table
