"""One Parquet data set that torchrun's workers write together, with a part from each.

The parts are written into a hidden folder, which takes the data set's name only when all are there.
So a reader finds the whole of one run, or nothing.
"""

import logging
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd

from mindrec.cli.output import write_parquet
from mindrec.errors import ConfigError, quote_values
from mindrec.system import PARTIAL, require_writable, sync
from mindrec.training.distributed import Workers

log = logging.getLogger(__name__)

# A part, or the scratch file that a killed worker of an earlier release left among them.
_OWN_FILE = re.compile(rf"part-\d{{5}}-of-\d{{5}}\.parquet|[0-9a-f]{{16}}{re.escape(PARTIAL)}")


def require_replaceable(out: Path | None) -> Path:
    """Return the data set's real path, or refuse one whose place can't be taken without a loss."""
    if out is None or out.suffix != ".parquet" or out.is_file():
        raise ConfigError(
            "under torchrun, --out must name a folder that ends in .parquet, "
            "for a part from each worker"
        )
    folder = out.resolve()
    if folder.is_mount():
        raise ConfigError(f"{out} is a mount point, which can't be replaced: name a folder in it")
    others = sorted(path.name for path in folder.glob("*") if not _OWN_FILE.fullmatch(path.name))
    if others:
        raise ConfigError(
            f"{out} would be replaced, but holds other files than an earlier run's parts "
            f"({quote_values(others, 3)}): move them, or choose another --out"
        )
    return folder


def write_parts(blocks: Iterable[pd.DataFrame], out: Path, workers: Workers, parts: int) -> None:
    """Write this worker's blocks as one of `parts` files, and publish them all as `out`.

    Every worker must call it. Those from rank `parts` on have nothing to write.
    """
    with _staging(out, workers) as staged, _naming_its_absence(staged, workers):
        if workers.rank < parts:
            part = staged / f"part-{workers.rank:05}-of-{parts:05}.parquet"
            write_parquet(blocks, part)
            sync(part)
        workers.wait_for_all()
        if workers.rank == 0:
            _publish(staged, require_replaceable(out))
            log.info("wrote %s in %d parts", out, parts)
    # A worker's exit status then says that the data set is there.
    workers.wait_for_all()


@contextmanager
def _staging(out: Path, workers: Workers) -> Iterator[Path]:
    """Give every worker the same new, hidden folder, which rank 0 removes if it is still there."""
    if workers.rank:
        yield workers.from_leader(None)
        return
    folder = out.resolve()
    require_writable(folder.parent)
    left_behind = re.compile(rf"\.{re.escape(folder.name)}\.[0-9a-f]{{16}}{re.escape(PARTIAL)}")
    for path in list(folder.parent.iterdir()):
        if left_behind.fullmatch(path.name):
            _remove(path, folder)
    staged = _hidden_name(folder)
    staged.mkdir()
    try:
        yield workers.from_leader(staged)
    finally:
        _remove(staged, folder)


@contextmanager
def _naming_its_absence(staged: Path, workers: Workers) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        if staged.is_dir():
            raise
        raise ConfigError(
            f"rank {workers.rank} can't find the folder for this run's parts in {staged.parent}: "
            "put --out on a disk that all machines share, and let no other run write it meanwhile"
        ) from error


def _publish(staged: Path, folder: Path) -> None:
    """Put the staged folder in the place of any earlier one, durably."""
    sync(staged)
    earlier = _hidden_name(folder)
    if folder.exists():
        folder.rename(earlier)
    try:
        staged.rename(folder)
    except OSError:
        with suppress(OSError):
            earlier.rename(folder)
        raise
    sync(folder.parent)
    shutil.rmtree(earlier, ignore_errors=True)


def _remove(staged: Path, folder: Path) -> None:
    # It is renamed first, so that a run that still uses it fails, and can't publish what is left.
    with suppress(FileNotFoundError):
        shutil.rmtree(staged.rename(_hidden_name(folder)), ignore_errors=True)


def _hidden_name(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.{secrets.token_hex(8)}{PARTIAL}")
