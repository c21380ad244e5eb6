"""From a file, folder or glob to unpacked bytes."""

import bz2
import glob
import gzip
import io
import logging
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

from mindrec.errors import DataError, listing
from mindrec.limits import MACHINE_MEMORY, MAX_COMPRESSION_RATIO, MAX_UNPACKED_BYTES

log = logging.getLogger(__name__)

DATA_SUFFIXES = (
    ".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".log", ".inter", ".item", ".user", ".parquet", ".pq",
    ".json", ".jsonl", ".ndjson", ".xlsx", ".gz", ".bz2", ".xz", ".zip",
)  # fmt: skip
ZIP_MAGIC = b"PK\x03\x04"
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh91AY": bz2.open, b"\xfd7zXZ": lzma.open}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError, ValueError, OverflowError)
# Small files may compress by any ratio.
_ALWAYS_ALLOWED_BYTES = 128 * 2**20


def read_sources(source: str | PathLike[str]) -> Iterator[tuple[str, bytes]]:
    """Each file's name and content, in natural name order."""
    for path in _paths(source):
        try:
            size = path.stat().st_size
            limit = min(MAX_UNPACKED_BYTES, MACHINE_MEMORY // 3)
            if size > limit:
                raise _too_large(str(path), limit)
            limit = min(limit, max(_ALWAYS_ALLOWED_BYTES, size * MAX_COMPRESSION_RATIO))
            with path.open("rb") as file:
                yield from _unpack(str(path), _read(file, str(path), limit), limit)
        except DataError:
            raise
        except _DAMAGE as error:
            raise DataError(f"can't read {path}: {getattr(error, 'strerror', None) or error}") from error


def _paths(source: str | PathLike[str]) -> list[Path]:
    if not isinstance(source, str | PathLike) or not str(source):
        raise DataError(f"expected a file, a folder, a glob or a DataFrame, not {listing([source])}")
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            names = _data_files([str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()], str(path))
            return [path / name for name in names]
        if path.exists():
            return [path]
        matches = sorted(glob.glob(str(path), recursive=True), key=_natural)  # noqa: PTH207 (may be absolute)
    except (OSError, ValueError) as error:
        raise DataError(f"can't read {path}: {error}") from error
    if files := [Path(match) for match in matches if Path(match).is_file()]:
        return files
    raise DataError(f"no such file or folder: {source}")


def _data_files(names: list[str], container: str) -> list[str]:
    visible = [name for name in names if not any(part.startswith((".", "_", "~$")) for part in PurePath(name).parts)]
    chosen = [name for name in visible if name.lower().endswith(DATA_SUFFIXES) and "readme" not in name.lower()]
    chosen = visible if len(visible) == 1 else chosen
    if not chosen:
        raise DataError(f"{container} holds no data files (CSV, TSV, Parquet, JSON Lines, xlsx or .inter)")
    if skipped := sorted(set(visible) - set(chosen)):
        log.warning("not read, since they don't look like data: %s in %s", listing(skipped), container)
    return sorted(chosen, key=_natural)


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _unpack(name: str, content: bytes, limit: int, depth: int = 0) -> Iterator[tuple[str, bytes]]:
    opener = next((opener for magic, opener in _OPENERS.items() if content.startswith(magic)), None)
    if depth > 2:
        raise DataError(f"{name} is packed more than twice: unpack it first")
    if opener:
        with opener(io.BytesIO(content)) as file:
            yield from _unpack(name, _read(file, name, limit), limit, depth + 1)
    elif content.startswith(ZIP_MAGIC):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > limit:
                raise _too_large(name, limit)
            if "xl/workbook.xml" in archive.namelist():
                yield name, content
                return
            members = _data_files([member for member in archive.namelist() if not member.endswith("/")], name)
            for member in members:
                for inner in _unpack(f"{name}/{member}", archive.read(member), limit, depth + 1):
                    limit -= len(inner[1])
                    yield inner
    else:
        yield name, content


def _read(file: Any, name: str, limit: int) -> bytes:
    content = io.BytesIO()
    while block := file.read(2**24):
        content.write(block)
        if content.tell() > limit:
            raise _too_large(name, limit)
    return content.getvalue()


def _too_large(name: str, limit: int) -> DataError:
    return DataError(f"{name} unpacks to more than the limit of {limit / 2**20:,.0f} MiB: unpack or split it first")
