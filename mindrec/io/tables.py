"""From any supported source to Arrow tables."""

import codecs
import csv
import io
import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from os import PathLike
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from mindrec.data.ids import spelling
from mindrec.errors import DataError, MindrecWarning, listing
from mindrec.io.delimited import CUT_OFF, HEADER_SEARCH_LINES, Table, read_delimited
from mindrec.io.names import USUAL_NAMES, plain
from mindrec.io.sources import ZIP_MAGIC, read_sources
from mindrec.limits import MAX_COLUMNS, MAX_LINE_BYTES, require_memory

log = logging.getLogger(__name__)

Source: TypeAlias = str | PathLike[str] | pd.DataFrame
# Arrow's JSON reader recurses on nested values, so only lines too short to nest deeply may reach it.
_SAFE_JSON_LINE = 4096


def read_tables(source: Source, named_columns: list[Any]) -> Iterator[Table]:
    """A table for each file that is not empty. `named_columns` help to recognise a header."""
    if isinstance(source, pd.DataFrame):
        columns = [to_arrow(column) for _, column in source.items()]
        yield Table("the DataFrame", pa.table(columns, [str(name) for name in source.columns]), is_text=False)
        return
    words = {word for role in ("user", "item", "time") for word in USUAL_NAMES[role]} | {"id"}
    words |= {plain(name) for name in named_columns if isinstance(name, str) and not name.isdigit()}
    for name, content in read_sources(source):
        if content.startswith(b"PAR1"):
            yield _read_parquet(name, content)
            continue
        content = _sheet_as_csv(name, content, words) if content.startswith(ZIP_MAGIC) else _as_utf8(name, content)
        if _has_line_over(content, MAX_LINE_BYTES):
            raise DataError(f"{name} has a line longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
        if re.match(rb'\s*(\[\s*)?\{\s*"', content):
            yield _read_json(name, content)
        elif re.search(rb"\S", content):
            yield read_delimited(name, content, words)
        else:
            log.warning("%s is empty", name)


def to_arrow(cells: Any) -> pa.Array:
    """A column of one type; where the cells differ in type, they become text."""
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        return pa.array([_cell_text(cell) for cell in cells], pa.string())


def _cell_text(cell: Any) -> str | None:
    if pd.api.types.is_list_like(cell):
        return json.dumps(list(cell), default=spelling)
    return None if pd.isna(cell) else spelling(cell)


def _as_utf8(name: str, content: bytes) -> bytes:
    """UTF-8 with plain line feeds."""
    content = content.removeprefix(codecs.BOM_UTF8)
    if not content.isascii():
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            # The incremental decoder tolerates a file that was cut within a character.
            text = codecs.getincrementaldecoder("utf-16" if wide else "utf-8")().decode(content)
        except UnicodeError:
            log.info("%s is not UTF-8: reading it as Windows-1252 (Latin-1)", name)
            text = content.decode("latin-1").translate(_WINDOWS_1252)
        content = text.encode()
    if b"\0" in content:
        raise DataError(f"{name} is not text, Parquet or xlsx (it holds NUL bytes): save it as UTF-8 CSV")
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in content else content


_WINDOWS_1252 = {code: bytes([code]).decode("cp1252", "ignore") or chr(code) for code in range(0x80, 0xA0)}


def _has_line_over(content: bytes, limit: int) -> bool:
    start = 0
    while len(content) - start > limit:
        start = content.rfind(b"\n", start, start + limit + 1) + 1
        if not start:
            return True
    return False


def _read_parquet(name: str, content: bytes) -> Table:
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        cells = file.metadata.num_rows * file.metadata.num_columns
        require_memory(cells * 12, f"reading {name}", "split it, or keep fewer columns", DataError)
        data = file.read()
        data.validate(full=True)
        return Table(name, data.replace_schema_metadata().rename_columns(data.column_names), is_text=False)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{name} is a damaged Parquet file: {str(error)[:200]}") from error


def _read_json(name: str, content: bytes) -> Table:
    # Arrow would also round integers past 64 bits.
    if not _has_line_over(content, _SAFE_JSON_LINE) and not re.search(rb"[:,\[]\s*\d{19}\d*\s*[,}\]]", content):
        try:
            data = pyarrow.json.read_json(pa.BufferReader(content))
            data.validate(full=True)
            return Table(name, data.rename_columns(data.column_names))
        except (pa.ArrowException, UnicodeError):
            pass  # mixed types, a JSON array or a faulty line, which the slower parser can take or name
    records: list[Any] = []
    left_out: Counter[str] = Counter()
    lines = [content] if content.lstrip().startswith(b"[") else content.split(b"\n")
    for number, line in enumerate(lines, 1):
        try:
            value = json.loads(line) if line.strip() else []
            records += value if isinstance(value, list) else [value]
        except (ValueError, RecursionError) as error:
            if number < len(lines) or number == 1:
                raise DataError(f"{name}, line {number} is not valid JSON: {str(error)[:100]}") from error
            left_out[CUT_OFF] = 1
    if not all(isinstance(record, dict) for record in records):
        raise DataError(f"{name} must hold one JSON object for each row")
    keys = list(dict.fromkeys(key for record in records for key in record))
    if len(keys) > MAX_COLUMNS:
        raise DataError(f"{name} has {len(keys):,} different keys, more than the limit of {MAX_COLUMNS:,}")
    try:
        return Table(
            name, pa.table({key: to_arrow([record.get(key) for record in records]) for key in keys}), left_out=left_out
        )
    except (UnicodeError, RecursionError) as error:
        raise DataError(f"{name} holds text or nesting that can't be read: {type(error).__name__}") from error


def _sheet_as_csv(name: str, content: bytes, header_words: set[str]) -> bytes:
    """The sheet whose top looks most like a header."""
    import openpyxl  # slow to import, and seldom needed

    def header_cells(sheet: Any) -> int:
        top = sheet.iter_rows(max_row=HEADER_SEARCH_LINES, values_only=True)
        return sum(plain(cell) in header_words for row in top for cell in row)

    text = io.StringIO()
    try:
        sheets = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets
        for each in sheets:
            each.reset_dimensions()
        sheet = max(sheets, key=header_cells)
        rows = [
            [_cell_text(cell) for cell in row]
            for row in sheet.iter_rows(values_only=True)
            if any(cell is not None for cell in row)
        ]
    except Exception as error:  # openpyxl lets through whatever its parsers raise
        raise DataError(f"{name} is a damaged xlsx file: {str(error)[:200]}") from error
    if len(sheets) > 1:
        others = listing(each.title for each in sheets if each is not sheet)
        warnings.warn(f"read the sheet {sheet.title!r} of {name}, and not {others}", MindrecWarning, stacklevel=2)
    width = max(map(len, rows), default=0)
    require_memory(len(rows) * width * 16, f"reading {name}", "clear its stray cells", DataError)
    csv.writer(text, lineterminator="\n").writerows(row + [None] * (width - len(row)) for row in rows)
    return b"sep=,\n" + text.getvalue().encode() if rows else b""
