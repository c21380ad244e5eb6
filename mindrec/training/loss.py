"""The training objective for one batch."""

import torch
from torch import Tensor, nn

from mindrec.config import X
from mindrec.nn.attention import attention_weights
from mindrec.nn.network import Network
from mindrec.training.batches import Batch
from mindrec.training.softmax import chunked_softmax_loss

# Far below any score, yet finite: a row whose negatives are all masked must not become NaN.
MASKED = -1e4
PROFILE_DROPOUT = 0.25


class Objective(nn.Module):
    """The softmax loss of the next clicks, given the interests after every click of a batch."""

    def __init__(self, network: Network, *, mask_seen: bool) -> None:
        super().__init__()
        self.network, self.mask_seen = network, mask_seen and X.get("seen", True)
        self.softmax_loss = chunked_softmax_loss

    def forward(self, batch: Batch, negatives: Tensor, corrections: Tensor) -> Tensor:
        network, config = self.network, self.network.config
        targets, present = batch.targets.flatten(0, 1), batch.present.flatten(0, 1)
        # One pass through the item tower gives one gradient for its table.
        parts = [batch.clicks.flatten(), targets.flatten(), negatives]
        clicks, labels, negative_vectors = network.items(torch.cat(parts)).split([len(part) for part in parts])
        # Some profiles are hidden, so that the model also serves users without one.
        profiles = network.profiles(batch.users.flatten())
        profiles = profiles * (torch.rand_like(profiles[:, :1]) >= PROFILE_DROPOUT)
        interests, active, _ = network.users.prefixes(clicks.unflatten(0, batch.clicks.shape), batch.counts, profiles)
        labels = labels.unflatten(0, targets.shape)
        positives = (interests[:, :, None] * labels[:, None]).sum(-1) if labels.shape[1] == 1 else (interests @ labels.mT).float()
        if config.attention == "paper":
            weights = attention_weights(positives[..., 0], active, config.attention_power)
            interests, active = weights[:, None] @ interests, active[:, :1]
            positives = (interests @ labels.mT).float()
        shares = present * X.get("hd", 0.7) ** torch.arange(present.shape[1], device=present.device)
        shares = shares / shares.sum(dim=1, keepdim=True)
        inactive = ~active * MASKED
        positives = positives + inactive[..., None] + ~present[:, None] * MASKED
        masked_columns = self._masked_columns(batch, negatives)
        padded_corrections = torch.cat([corrections, corrections[:1]])

        def offsets(rows: slice) -> Tensor:
            columns = masked_columns[rows]
            return padded_corrections.repeat(len(columns), 1).scatter_(1, columns, MASKED)[:, :-1]

        def loss(partitions: Tensor, positives: Tensor, rows: slice) -> Tensor:
            partitions = torch.logaddexp(partitions + inactive[rows], positives.logsumexp(dim=2))
            p = X.get("sharp", 1)
            calibrated = partitions.logsumexp(dim=1, keepdim=True) - (positives * p).logsumexp(dim=1) / p
            if config.specialization:
                best, chosen = positives.max(dim=1)
                if X.get("wta"):
                    own = partitions.logsumexp(dim=1, keepdim=True) - best
                elif X.get("mix"):
                    own = -(positives - partitions[..., None]).amax(dim=1)
                else:
                    own = partitions.gather(1, chosen) - best
                calibrated = torch.lerp(calibrated, own, config.specialization)
            return (calibrated * shares[rows]).sum()

        total = self.softmax_loss(interests.float(), negative_vectors.float(), positives, offsets, loss) / len(targets)
        if X.get("cos") and interests.shape[1] > 1:
            u = torch.nn.functional.normalize(interests, dim=-1)
            K = u.shape[1]
            c = (u.sum(1).square().sum(-1) - K) / (K * (K - 1))
            total = total + X["cos"] * (c - X.get("cm", 0.6)).relu().mean()
        return total

    def _masked_columns(self, batch: Batch, negatives: Tensor) -> Tensor:
        """For each position, the negatives that are its own targets or, with `mask_seen`, its earlier clicks.

        Entries that mask nothing point one past the last negative.
        """

        def columns(items: Tensor) -> Tensor:
            found = torch.searchsorted(negatives, items)
            return torch.where(negatives[found.clamp_max(len(negatives) - 1)] == items, found, len(negatives))

        masked = columns(batch.targets)
        if self.mask_seen:
            window = self.network.users.window
            earlier = nn.functional.pad(columns(batch.clicks), (window - 1, 0)).unfold(1, window, 1)
            visible = torch.arange(window, 0, -1, device=masked.device) <= batch.counts[..., None]
            masked = torch.cat([masked, torch.where(visible, earlier, len(negatives))], dim=2)
        return masked.flatten(0, 1)
