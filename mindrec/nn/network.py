"""The two towers."""

import torch
from torch import Tensor, nn

from mindrec.config import Config
from mindrec.data.features import Features
from mindrec.nn.band import Band
from mindrec.nn.embeddings import FeatureEmbedding, ItemTower
from mindrec.nn.encoder import CausalEncoder
from mindrec.nn.extractors import EXTRACTORS, Interests
from mindrec.nn.layers import Dropout, Relu

# Behind an encoder, older clicks arrive through the states of newer ones.
REACH_WITH_ENCODER = 32


class UserTower(nn.Module):
    """Click vectors and a profile to interests: encoder, extractor, then ReLU layers."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        assert config.dim and config.window and config.temperature and config.dropout is not None, (
            "fit_to_data sets these"
        )
        self.config, self.window, self.temperature = config, config.window, config.temperature
        self.reach = min(self.window, REACH_WITH_ENCODER) if config.encoder_layers else self.window
        dim = config.dim
        self.norm = nn.LayerNorm(dim) if config.similarity == "cosine" else None
        self.dropout = Dropout(config.dropout)
        self.encoder = None
        if config.encoder_layers:
            self.encoder = CausalEncoder(dim, config.encoder_layers, self.window, config.dropout)
        self.extractor = EXTRACTORS[config.extractor](config, dim, self.reach)
        self.has_residual = config.residual and config.extractor != "none"
        if self.has_residual:
            gate = torch.zeros(config.interests, dim)
            gate[0] = 1  # given to every interest, the newest click would make them near copies
            self.residual_gate = nn.Parameter(gate)
        self.head = None
        if not config.extractor.startswith("comirec"):
            self.head = nn.Sequential(nn.Linear(dim, 2 * dim), Relu(), nn.Linear(2 * dim, dim))

    def forward(self, clicks: Tensor, lengths: Tensor, profiles: Tensor) -> Interests:
        """The interests of whole histories.

        `clicks` is `[rows, length, dim]`, padded on the left, `lengths` is `[rows]` and `profiles` `[rows, dim]`.
        """
        counts = lengths[:, None] + torch.arange(1 - clicks.shape[1], 1, device=clicks.device)
        counts = counts.clamp(1, self.window)
        interests = self._route(clicks, counts, profiles, Band.whole_history(counts[:, -self.reach :], self.reach))
        return Interests(*(part[:, 0] for part in interests))

    def prefixes(self, clicks: Tensor, counts: Tensor, profiles: Tensor) -> Interests:
        """The interests after every click, as `[rows * length, ...]`. Position `t` has a history of `counts[:, t]`."""
        counts = counts.clamp_max(self.window)
        band = Band.every_prefix(counts, self.reach, self.extractor.block_size)
        return Interests(*(part.flatten(0, 1) for part in self._route(clicks, counts, profiles, band)))

    def _route(self, clicks: Tensor, counts: Tensor, profiles: Tensor, band: Band) -> Interests:
        # Either way the clicks are lengthened; fresh embeddings would be squashed to nothing.
        states = self.dropout(clicks * clicks.shape[-1] ** 0.5 if self.norm is None else self.norm(clicks))
        states = states[:, -band.length :] if self.encoder is None else self.encoder(states, counts, band.length)
        vectors, active, coupling = self.extractor(states, band)
        if self.has_residual:
            vectors = vectors + self.residual_gate * band.newest(states)[:, :, None]
        # Adding the profile before a linear layer is the paper's concatenation, with its matrix folded in.
        joined = vectors + profiles.view(-1, vectors.shape[1], 1, vectors.shape[3])
        if self.head is None:
            vectors = joined
        else:
            vectors = self.head(joined) + vectors if self.has_residual else self.head(joined)
        vectors = vectors.float()
        squared_length = vectors.square().sum(-1, keepdim=True) + 1e-12 if self.config.similarity == "cosine" else 1
        return Interests(vectors * (squared_length**-0.5 / self.temperature), active, coupling)


class Network(nn.Module):
    """An item's score for a user is its best dot product with any active interest."""

    def __init__(self, config: Config, item_features: Features, user_features: Features) -> None:
        super().__init__()
        assert config.dim, "fit_to_data sets this"
        self.config = config
        self.items = ItemTower(item_features, config.dim, unit_length=config.similarity == "cosine")
        self.profiles = FeatureEmbedding(user_features, config.dim)
        self.users = UserTower(config)

    @property
    def device(self) -> torch.device:
        return self.items.ids.weight.device
