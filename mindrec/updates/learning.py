"""Updates a folder's model with files and live events, and sets aside what the check objects to."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from mindrec.data.batch import Batch
from mindrec.data.events import as_events, with_linked_users
from mindrec.data.ids import canonical_text
from mindrec.data.impressions import pruned
from mindrec.data.meanings import describe_kinds
from mindrec.data.splits import of_kinds
from mindrec.errors import ConfigError, UpdateRefusedError, warn
from mindrec.io.interactions import FINDINGS
from mindrec.models.features import SideInformation, missing_titles
from mindrec.models.recommender import Recommender
from mindrec.storage import facts
from mindrec.storage.folder import prepare_folder
from mindrec.storage.versions import contents_of
from mindrec.updates.untrained import is_untrained

# A large attack can hide a smaller one, but each round trains again.
MAX_ROUNDS_OF_SUSPECTS = 3
# So many files without times are recognised if they come again.
KNOWN_UNTIMED_FILES = 100


class Files(NamedTuple):
    """What an update has read from its files.

    Deliveries stay in frames of their own, as equal rows count twice within a frame and once across
    frames.
    """

    events: Sequence[pd.DataFrame] = ()
    impressions: Sequence[pd.DataFrame] = ()
    items: pd.DataFrame | None = None
    users: pd.DataFrame | None = None
    titles: pd.DataFrame | None = None

    @classmethod
    def joined(cls, deliveries: Sequence["Files"]) -> "Files":
        """Join deliveries of events, impressions and titles."""
        titles = [each.titles for each in deliveries if each.titles is not None]
        every_title = None
        if titles:
            every_title = pd.concat(titles, ignore_index=True)
            every_title = every_title[~every_title["item_id"].map(canonical_text).duplicated()]
        return cls(
            [frame for each in deliveries for frame in each.events],
            [frame for each in deliveries for frame in each.impressions],
            titles=every_title,
        )

    @property
    def has_features(self) -> bool:
        return self.items is not None or self.users is not None

    @property
    def is_empty(self) -> bool:
        return not (self.events or self.impressions or self.has_features)

    def without(self, users: list[Any], negative_kinds: tuple[str, ...]) -> "Files":
        """Leave out some users' events, but for negative ones, which reach nobody else's lists."""

        def kept(frame: pd.DataFrame) -> pd.DataFrame:
            events = as_events(frame)
            owners = with_linked_users(events)["user_id"].map(canonical_text)
            is_kept = ~owners.isin(map(canonical_text, users)).to_numpy()
            if negative_kinds:
                is_kept |= of_kinds(events, negative_kinds)
            events = events[is_kept]
            events.attrs = frame.attrs
            return events

        return self._replace(events=[kept(frame) for frame in self.events if len(frame)])


class Learned(NamedTuple):
    """What an update did.

    Attributes:
        model: The model that it saved, or None.
        refusal: The check's first objection, if it had any.
        has_files: Whether the files' events are now learned or set aside, and not left out.
        are_files_at_fault: Whether they were left out, and the live events passed without them.
    """

    model: Recommender | None
    refusal: UpdateRefusedError | None = None
    has_files: bool = True
    are_files_at_fault: bool = False


@dataclass(frozen=True)
class Updater:
    """Updates the model of a folder. Hold the folder's lock from `load` to the end of `learn`.

    Attributes:
        report: Takes lines that say what is being done.
        out: Where to save, if not in the folder.
        force: Save the new version even if it fails the check.
    """

    folder: Path
    report: Callable[[Iterable[str]], None]
    store: str | None = None
    device: str = "auto"
    index: str | None = None
    keep_versions: int | None = None
    out: Path | None = None
    epochs: int | None = None
    force: bool = False

    @property
    def is_in_place(self) -> bool:
        return self.out is None or self.out.resolve() == self.folder.resolve()

    def load(self) -> Recommender:
        """Open the version that serves, with the live events that wait."""
        return Recommender.load(self.folder, device=self.device, index=self.index, store=self.store)

    def learn(self, model: Recommender, files: Files) -> Learned:
        """Learn the files and the waiting events. What the check objects to is taken out."""
        prepare_folder(self.out or self.folder)
        set_aside = facts.describe_store(self.folder, self.store)["set_aside"]
        if set_aside:
            warn(f"{set_aside:,} events of a refused night are still set aside")
        try:
            return Learned(self._learn_all(model, files))
        except UpdateRefusedError as refusal:
            if not self.is_in_place:
                return Learned(None, refusal, has_files=False)
            return self._learn_the_rest(model, files, refusal)

    def _learn_all(self, model: Recommender, files: Files) -> Recommender | None:
        """Update the model and save it. Return it, or None if there was nothing to save."""
        on_worse = "warn" if self.force else "raise"
        if waiting := _unlearned(model):
            self.report([f"{waiting:,} live or remembered events were waiting"])
        for events in files.events:
            if len(events):
                self._add_events(model, events)
        newly_shown = sum(self._add_impressions(model, each) for each in files.impressions)
        if is_untrained(model.engine):
            # Its first training starts from scratch, so the files only have to be kept until then.
            has_changed = not files.is_empty
            _describe_items(model, files)
        elif has_changed := bool(newly_shown or files.has_features or _has_to_learn(model)):
            model.update(
                item_features=files.items,
                user_features=files.users,
                titles=files.titles,
                epochs=self.epochs,
                on_worse=on_worse,
            )
        if not has_changed:
            self.report(["nothing to learn, so the model is unchanged"])
            if self.is_in_place and self._keeps_as_many_versions():
                return None
        out = self.out or self.folder
        # Another folder gets a copy of the facts, so that it stands on its own.
        store = self.store if self.is_in_place else None
        model.save(out, store=store, keep_versions=self.keep_versions, on_worse=on_worse)
        assert model.last_save is not None
        self.report([f"saved as version {model.last_save.version}", f"model: {out}"])
        return model

    def _keeps_as_many_versions(self) -> bool:
        return self.keep_versions in (None, contents_of(self.folder).keep_versions)

    def _learn_the_rest(
        self, model: Recommender, files: Files, first: UpdateRefusedError
    ) -> Learned:
        """Take out what the check objects to, until the rest passes or nothing is left."""
        refusal = first
        has_files = True
        for attempt in count():
            suspects = refusal.check["suspects"]
            if suspects and attempt < MAX_ROUNDS_OF_SUSPECTS:
                events = facts.set_users_aside(self.folder, model.engine, suspects, self.store)
                self._report_set_aside(f"{events:,} events of {len(suspects):,} suspects")
                files = files.without(suspects, model.engine.interactions.negative_kinds)
            elif not files.is_empty:
                self.report(["the files are left out, and the live events are tried alone"])
                files = Files()
                has_files = False
            else:
                break
            model = self.load()  # events can't be taken out of a model again
            try:
                return Learned(self._learn_all(model, files), first, has_files, not has_files)
            except UpdateRefusedError as again:
                refusal = again
        # Otherwise they would stay in the trend, and fail every later night too.
        if events := facts.set_aside(self.folder, model.engine, self.store):
            self._report_set_aside(f"{events:,} live events")
        return Learned(None, first, has_files)

    def _report_set_aside(self, what: str) -> None:
        command = f"mindrec store --model {self.folder}"
        self.report([f"{what} are set aside, until `{command}` with --release or --drop"])

    def _add_events(self, model: Recommender, events: pd.DataFrame) -> None:
        """Have the model remember a file's events, and say how it was read and what was new."""
        if "timestamp" not in events and "event_id" not in events:
            # Nothing tells one such event from its copy, so the file is recognised as a whole.
            digest = _digest(events)
            known = model.engine.notes.untimed_files
            if digest in known:
                self.report([f"this file of {len(events):,} events was learned before"])
                return
            model.note(untimed_files=(*known, digest)[-KNOWN_UNTIMED_FILES:])
        in_training = model.engine.notes.reading
        reading = events.attrs.get("reading", {})
        options = reading.get("options")
        if in_training and options:
            self.report([_describe_reading(options, in_training)])
        elif options:
            model.note(reading=options)
        with warnings.catch_warnings(action="ignore"):  # `remember` gives the same warnings
            merged = model.engine.interactions.merge(Batch.of_frames(events).events)
        self.report(describe_kinds(reading, merged.interactions.negative_kinds))
        self.report([merged.describe()])
        model.remember(events)

    def _add_impressions(self, model: Recommender, impressions: pd.DataFrame) -> int:
        """Have the model remember a file's impressions, and return how many more it then keeps."""

        def kept() -> int:
            table = pruned(model.engine.interactions).impressions
            return 0 if table is None else table.event_count

        before = kept()
        model.remember(impressions=impressions)
        added = kept() - before
        self.report([f"{len(impressions):,} impressions, of which {added:,} are new and recent"])
        return added


def _digest(events: pd.DataFrame) -> str:
    rows = pd.util.hash_pandas_object(events, index=False)
    return hashlib.sha256(rows.to_numpy().tobytes()).hexdigest()[:16]


def _unlearned(model: Recommender) -> int:
    """Count the events that the model remembers, but has not been trained on."""
    interactions = model.engine.interactions
    return len(interactions.histories.items) - int(interactions.learned.sum())


def _has_to_learn(model: Recommender) -> bool:
    """Say whether the model holds events, or changes of the catalogue, that it has not learned."""
    engine = model.engine
    features = engine.trained.item_features, engine.trained.user_features
    side = SideInformation(engine.interactions, *features, engine.rules.attributes)
    return bool(_unlearned(model)) or side.has_unlearned_items()


def _describe_items(model: Recommender, files: Files) -> None:
    """Give an untrained model the files' items as attributes, which its first training reads."""
    if files.users is not None:
        raise ConfigError("the model is not trained yet, and has no features of users")
    if files.titles is not None:
        model.set_items(missing_titles(model.engine, files.titles, files.items))
    if files.items is not None:
        model.set_items(files.items)


def _describe_reading(used: dict[str, Any], in_training: dict[str, Any]) -> str:
    """Say which of the reader's options came from training, and which flags replaced."""
    kept = []
    changed = []
    for name, value in used.items():
        if name in FINDINGS:
            continue
        if value != in_training.get(name):
            changed.append(f"{name}={value!r}")
        elif value not in (None, []):
            kept.append(f"{name}={value!r}")
    line = "read as in training"
    if kept:
        line += f", with {', '.join(kept)}"
    if changed:
        line += f"; this time {', '.join(changed)}"
    return line
