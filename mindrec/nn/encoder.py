"""A small causal transformer that lets each click see the clicks before it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mindrec.nn.layers import Dropout, Relu

HEAD_WIDTH = 32


class CausalEncoder(nn.Module):
    """Pre-norm attention layers with a learned bias for each distance, so that absolute position never matters."""

    def __init__(self, dim: int, layers: int, window: int, dropout: float) -> None:
        super().__init__()
        heads = dim // HEAD_WIDTH if dim % HEAD_WIDTH == 0 else 1
        slopes = torch.linspace(1.5, 0.5, heads)
        self.distance_bias = nn.Parameter(-torch.arange(window).log1p()[:, None] * slopes)
        self.layers = nn.ModuleList(_Layer(dim, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(dim)

    def forward(self, states: Tensor, counts: Tensor) -> Tensor:
        """Position `t` of `states` `[rows, length, dim]` attends to itself and `counts[:, t] - 1` before it."""
        positions = torch.arange(states.shape[1], device=states.device)
        distance = positions[:, None] - positions
        bias = functional.embedding(distance.clamp(0, len(self.distance_bias) - 1), self.distance_bias)
        visible = (distance >= 0) & (distance < counts[:, :, None])
        bias = bias.permute(2, 0, 1).contiguous() + torch.where(visible, 0.0, -torch.inf)[:, None]
        for layer in self.layers:
            states = layer(states, bias)
        return self.norm(states)


class _Layer(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim, bias=False))
        self.merge = nn.Sequential(nn.Linear(dim, dim), Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), Relu(), nn.Linear(2 * dim, dim), Dropout(dropout)
        )

    def forward(self, states: Tensor, bias: Tensor) -> Tensor:
        query, key, value = self.project(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        scores = (query * query.shape[-1] ** -0.5) @ key.mT + bias
        states = states + self.merge((scores.softmax(dim=-1) @ value).transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)
