"""Interests for many histories of uneven length."""

import numpy as np
import torch
from torch import Tensor

from mindrec.data.sequences import Sequences
from mindrec.nn.extractors import Interests
from mindrec.nn.network import UserTower

CLICKS_PER_BATCH = 4096


@torch.inference_mode()
def infer_interests(tower: UserTower, table: Tensor, histories: Sequences, profiles: Tensor) -> Interests:
    """`table` holds the item vectors. Histories of similar length share a batch, so little padding is computed."""
    lengths = np.minimum(histories.lengths, tower.window)
    order = np.argsort(-lengths, kind="stable")
    parts, start = [], 0
    while start < len(order):
        width = max(1, int(lengths[order[start]]))
        rows = order[start : start + max(1, CLICKS_PER_BATCH // max(width, tower.reach // 4))]
        clicks = torch.from_numpy(histories.take(rows, width).padded(width)).to(table.device)
        counts = torch.from_numpy(lengths[rows]).to(table.device)
        parts.append(tower(torch.embedding(table, clicks), counts, profiles[torch.from_numpy(rows)]))
        start += len(rows)
    if len(order) == 1:
        return parts[0]
    restore = torch.from_numpy(np.argsort(order))
    return Interests(*(torch.cat(pieces)[restore] for pieces in zip(*parts, strict=True)))
