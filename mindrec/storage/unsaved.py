"""What has happened to a model in memory since it was last in its folder."""

import math
import secrets
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mindrec.data.archived import without_forgotten
from mindrec.data.batch import Batch
from mindrec.data.cells import Cells, last_set
from mindrec.data.erasures import Erasures
from mindrec.data.placements import Placement
from mindrec.storage.database import Address

# So many waiting batches are merged into one, lest a model that is never saved grows for ever.
MAX_WAITING = 256


class Origin(NamedTuple):
    """The folder that a model was loaded from, and its version's number and state there."""

    folder: Path
    version: int
    state: str


def random_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True, eq=False)
class Unsaved:
    """What `save` must know beside the engine. Its pickle holds no password and no erased id.

    Attributes:
        facts: The changes to attributes and placements, and the erasures, that wait to be written.
        is_changed: Whether the version itself has changed.
        events_since: The Unix time at which it was first given events that are not saved.
        training_id: Identifies its last `fit` or `update`. Each is one version.
        origin: Where it was loaded from, unless it has been fitted since.
        folder: Where it was loaded from, or else last saved.
        owns_archive: Whether that folder's archive and retention go along to the next one, because
            the model was loaded from there or has left its own there.
        address: That folder's store, unless it is SQLite.
        retention: The durations that were set, as text.
        retired: The events that have left the model, and wait for the archive.
    """

    facts: tuple[Batch, ...] = ()
    is_changed: bool = True
    events_since: float = math.inf
    training_id: str = ""
    origin: Origin | None = None
    folder: Path | None = None
    owns_archive: bool = False
    address: Address | None = None
    retention: dict[str, str] = field(default_factory=dict)
    retired: tuple[pd.DataFrame, ...] = ()

    @property
    def cells(self) -> list[Cells]:
        """The waiting changes to attributes, oldest first."""
        changes = (cells for batch in self.facts for cells in batch.cells)
        return sorted(changes, key=lambda cells: cells.written or 0)

    def is_from(self, folder: Path) -> bool:
        """Says whether the model was loaded from this folder, and has not been fitted since."""
        return self.origin is not None and self.origin.folder == folder.resolve()

    @property
    def placements(self) -> list[Placement]:
        """The waiting revisions of placements, oldest first."""
        return [each for batch in self.facts for each in batch.placements]

    def after(self, batch: Batch, at: float | None = None) -> "Unsaved":
        """Notes that a batch was applied. It arrived at the Unix time `at`, or now."""
        at = time.time() if at is None else at
        state = self
        if len(batch.events) or len(batch.impressions):
            state = replace(state, is_changed=True, events_since=min(self.events_since, at))
        if not batch.cells and not batch.erasures and not batch.placements:
            return state
        if batch.erasures:
            retired = tuple(without_forgotten(rows, batch.erasures) for rows in self.retired)
            state = replace(state, retired=retired)
        written = [cells._replace(written=at) for cells in batch.cells]
        facts = Batch(cells=written, erasures=batch.erasures, placements=batch.placements)
        state = replace(state, facts=(*self.facts, facts))
        if len(state.facts) < MAX_WAITING:
            return state
        erasures = Erasures.of_rows(row for each in state.facts for row in each.erasures)
        facts = Batch(cells=last_set(state.cells), erasures=erasures, placements=state.placements)
        return replace(state, facts=(facts,))

    def after_training(self, started: float, *, from_scratch: bool) -> "Unsaved":
        """Notes a `fit` or an `update` that began at this Unix time. The facts outlive both."""
        state = replace(self, is_changed=True, training_id=random_id())
        return replace(state, events_since=started, origin=None) if from_scratch else state

    def after_save(self, origin: Origin) -> "Unsaved":
        """Notes a save to the folder that the model came from."""
        state = self.after_save_to(origin.folder, self.address)
        return replace(state, facts=(), is_changed=False, origin=origin)

    def after_save_to(self, folder: Path, address: Address | None) -> "Unsaved":
        """Notes a save to any folder. The facts go on waiting, since the next may lack them."""
        state = replace(self, events_since=math.inf)
        if self.origin is not None and not self.is_from(folder):
            return state
        state = replace(state, folder=folder.resolve(), address=address, retention={}, retired=())
        return replace(
            state, owns_archive=bool(self.owns_archive or self.retired or self.retention)
        )
