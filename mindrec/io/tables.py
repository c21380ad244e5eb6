"""Reading any supported source into Arrow tables: frames, Parquet, JSON, xlsx and text."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, islice
from os import PathLike
from pathlib import PurePath
from typing import Any, Protocol, TypeAlias
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
from charset_normalizer import from_bytes

from mindrec.data.ids import as_data_errors, canonical_text, parse_ids
from mindrec.errors import ConfigError, DataError, quote_values, suggestion, warn
from mindrec.io.catalogues import HANDLES
from mindrec.io.columns import FALLBACK_NAMES, USUAL_NAMES, Table, candidates, plain
from mindrec.io.delimited import CUT_OFF, HEADER_SEARCH_LINES, SAMPLE_LINES, IsName, read_delimited
from mindrec.io.nested import NO_FIELDS
from mindrec.io.sources import ZIP_MAGIC, read_sources
from mindrec.limits import MAX_COLUMNS, MAX_LINE_BYTES, require_memory


class ArrowStream(Protocol):
    """A table of Arrow, polars, DuckDB or any library with Arrow's stream interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Source: TypeAlias = str | PathLike[str] | pd.DataFrame | ArrowStream
# These settings make charset_normalizer take the first encoding that decodes the file. By default
# it picks the one that reads most like prose, which garbles files of ids.
_FIRST_THAT_DECODES: dict[str, Any] = {
    "steps": 1,
    "chunk_size": 1,
    "threshold": 100,
    "preemptive_behaviour": False,
}
MAX_RECORD_FIELDS = 1024
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
# An object may start on a later line, so that JSON below a comment is not mistaken for CSV.
_JSON = re.compile(rb'\A\s*(\[\s*)?\{\s*"|^(\[\s*)?\{\s*"[^"\n]+" *:[^\t\n]*$', re.MULTILINE)


def source_name(source: Source) -> str:
    """Return how messages refer to a source."""
    return str(source) if isinstance(source, str | PathLike) else f"the {type(source).__name__}"


def read_tables(
    source: Source,
    part: str,
    named_columns: list[Any],
    encoding: str | None,
    sheet: str | None = None,
) -> Iterator[Table]:
    """Yield a table for each file of a source that is not empty, or one for a frame.

    Args:
        source: A path, folder, glob or frame.
        part: Which files of a RecBole data set to read: "inter", "item" or "user".
        named_columns: Names that the caller expects, which help to recognise a header.
        encoding: The encoding of text files, or None to detect it.
        sheet: The sheet to read of an xlsx file, or None to choose it by its header.
    """
    name = source_name(source)
    if isinstance(source, pd.DataFrame):
        columns = [_to_arrow(column) for _, column in source.items()]
        source = pa.table(columns, [str(each) for each in source.columns])
    if hasattr(source, "__arrow_c_stream__"):
        yield Table(name, pa.RecordBatchReader.from_stream(source).read_all(), is_text=False)
        return
    words = ["id", *HANDLES, *USUAL_NAMES["user"], *USUAL_NAMES["item"], *USUAL_NAMES["time"]]
    words += [*FALLBACK_NAMES["user"], *FALLBACK_NAMES["item"]]
    words += [plain(name) for name in named_columns if isinstance(name, str) and not name.isdigit()]
    header = re.compile("|".join(words))

    def is_name(cell: object) -> bool:
        return bool(header.fullmatch(plain(str(cell))))

    for name, content in read_sources(source, part):
        if sheet is not None and not content.startswith(ZIP_MAGIC):
            warn(f"{name} is no xlsx file, so it is read whole, and not its sheet {sheet!r}")
        if content.startswith(b"PAR1"):
            yield _with_partitions(_read_parquet(name, content), source)
            continue
        if content.startswith(ZIP_MAGIC):
            content = _sheet_as_csv(name, content, is_name, part, sheet)
            used = ""
        else:
            content, used = _decoded(name, content, encoding)
        if len(content) > MAX_LINE_BYTES and max(map(len, io.BytesIO(content))) > MAX_LINE_BYTES:
            raise DataError(
                f"{name} has a line longer than the limit of {MAX_LINE_BYTES >> 20} MiB"
            )
        if not re.search(rb"\S", content):
            warn(f"{name} is empty")
            continue
        if _JSON.search(content, 0, 2**13):
            table = _read_json(name, content)
        else:
            table = read_delimited(name, content, is_name)
        yield _with_partitions(replace(table, encoding=used), source)


def _with_partitions(table: Table, source: Source) -> Table:
    """Add a column for each `key=value` folder between the source and the file."""
    for folder in PurePath(table.name).parent.parts:
        key, _, value = map(unquote, folder.partition("="))
        if not value or folder in PurePath(str(source)).parts or key in table.data.column_names:
            continue
        text = None if value == "__HIVE_DEFAULT_PARTITION__" else value
        cell = parse_ids(pa.array([text], pa.string()))[0]
        table.data = table.data.append_column(key, pa.repeat(cell, len(table.data)))
    return table


def _to_arrow(cells: Any, max_fields: int = MAX_RECORD_FIELDS) -> pa.Array:
    """Convert Python values to an Arrow column, as text if they differ in type."""
    if getattr(cells, "dtype", object) == object and any(map(_is_nested, cells)):  # noqa: E721 (a dtype)
        return _nested_to_arrow(list(cells), max_fields)
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, ArithmeticError, TypeError):
        return pa.array([_cell_text(cell) for cell in cells], pa.string())


def _nested_to_arrow(cells: list[Any], max_fields: int) -> pa.Array:
    """Convert records, or lists of records. Other nested values lose their content.

    Arrow could do this itself, but it makes a full column of every key that any record has, which
    takes quadratic memory where keys are ids. So records with over `max_fields` keys stay closed.
    """
    entries = [entry for cell in cells if isinstance(cell, list | tuple) for entry in cell]
    values = entries or cells
    records = [value if type(value) is dict else {} for value in values]
    keys = dict.fromkeys(key for record in records for key in record)
    if not 0 < len(keys) <= max_fields:
        return pa.repeat(pa.scalar({}, NO_FIELDS), len(cells))
    if entries and any(type(cell) is dict for cell in cells):
        # Some exporters write a list of one record as the record alone.
        listed = [[cell] if type(cell) is dict else cell for cell in cells]
        return _nested_to_arrow(listed, max_fields)
    # The inner records share what is left of the limit. Halving it also bounds the depth.
    inner = {key for record in records for key, value in record.items() if _is_nested(value)}
    share = (max_fields - len(keys)) // max(2, len(inner))
    fields = [_to_arrow([record.get(key) for record in records], share) for key in keys]
    is_null = pa.array([type(value) is not dict for value in values])
    column = pa.StructArray.from_arrays(fields, [str(key) for key in keys], mask=is_null)
    if not entries:
        return column
    lengths = [len(cell) if isinstance(cell, list | tuple) else 0 for cell in cells]
    return pa.ListArray.from_arrays(list(accumulate(lengths, initial=0)), column)


def _is_nested(cell: object) -> bool:
    return type(cell) is dict or (
        isinstance(cell, list | tuple) and not {dict, list}.isdisjoint(map(type, cell))
    )


def _cell_text(cell: Any) -> str | None:
    if pd.api.types.is_list_like(cell):
        return json.dumps(list(cell), default=canonical_text)
    return None if pd.isna(cell) else canonical_text(cell)


def _decoded(name: str, content: bytes, encoding: str | None) -> tuple[bytes, str]:
    """Return the content as UTF-8 with plain line feeds, and the encoding that it had."""
    content = content.removeprefix(codecs.BOM_UTF8)
    used = (
        encoding or from_bytes(content, cp_isolation=_ENCODINGS, **_FIRST_THAT_DECODES)[0].encoding
    )
    try:
        content = content.decode(used).removeprefix("\ufeff").encode()
    except (LookupError, TypeError) as error:
        raise ConfigError(
            f"unknown encoding {encoding!r}: name one such as 'utf-8' or 'cp1251'"
        ) from error
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(used, "replace").count("\n") + 1
        raise DataError(
            f"{name}, line {line} is not {used}: fix it, or change encoding= or --encoding"
        ) from error
    if b"\0" in content:
        raise DataError(
            f"{name} is not text, Parquet or xlsx (it holds NUL bytes): save it as UTF-8 CSV"
        )
    if not encoding and not used.startswith("utf"):
        warn(
            f"reading text that is not UTF-8 as {used}; "
            "if that is wrong, name its encoding= or --encoding"
        )
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content, codecs.lookup(used).name


def _read_parquet(name: str, content: bytes) -> Table:
    with as_data_errors(f"{name}, a damaged Parquet file"):
        file = pq.ParquetFile(pa.BufferReader(content))
        size = file.metadata.num_rows * file.metadata.num_columns * 12
        require_memory(size, f"reading {name}", "split it, or keep fewer columns", DataError)
        data = file.read()
        data.validate(full=True)
        return Table(name, data.replace_schema_metadata(), is_text=False)


def _read_json(name: str, content: bytes) -> Table:
    text = content.decode()
    # Arrow's parser is fast, but would guess that some ids are dates. So it is given the types of
    # the first rows. If a later row doesn't fit them, Python's parser reads the file.
    with suppress(pa.ArrowException):
        sample_size = 0 if text[0] == "[" else SAMPLE_LINES
        first = _as_table(name, list(islice(_records(name, text, Counter()), sample_size)))
        strict = pyarrow.json.ParseOptions(
            explicit_schema=first.schema, unexpected_field_behavior="error"
        )
        data = pyarrow.json.read_json(pa.BufferReader(content), parse_options=strict)
        data.validate(full=True)
        return Table(name, data)
    left_out = Counter[str]()
    return Table(name, _as_table(name, list(_records(name, text, left_out))), left_out=left_out)


def _records(name: str, text: str, left_out: Counter[str]) -> Iterator[Any]:
    """Yield the values of JSON Lines, of indented objects one after another, or of an array."""
    decoder = json.JSONDecoder()
    non_space = re.compile(r"\S")
    end = 0
    while True:
        found = non_space.search(text, end)
        if found is None:
            break
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            if not end or text.find("\n", found.start()) >= 0:
                line = text.count("\n", 0, found.start()) + 1
                raise DataError(
                    f"{name}, line {line} is not valid JSON: {str(error)[:100]}"
                ) from error
            left_out[CUT_OFF] = 1
            return
        yield from value if isinstance(value, list) else [value]


def _as_table(name: str, records: list[Any]) -> pa.Table:
    if not all(isinstance(record, dict) for record in records):
        raise DataError(f"{name} must hold one JSON object for each row")
    keys = dict.fromkeys(key for record in records for key in record)
    if len(keys) > MAX_COLUMNS:
        raise DataError(
            f"{name} has {len(keys):,} different keys, more than the limit of {MAX_COLUMNS:,}"
        )
    return pa.table({key: _to_arrow([record.get(key) for record in records]) for key in keys})


def _sheet_as_csv(
    name: str, content: bytes, is_name: IsName, part: str, wanted: str | None
) -> bytes:
    """Convert to CSV the `wanted` sheet of an xlsx file, or the one whose header suits `part`."""
    import openpyxl  # slow to import, and seldom needed

    def suitability(sheet: Any) -> tuple[bool, int]:
        head = islice(sheet.values, HEADER_SEARCH_LINES)
        known = [str(cell) for row in head for cell in row if is_name(cell)]
        # A sheet that names both users and items is the log, and not a file of features.
        is_log = all(candidates(known, role) for role in ("user", "item"))
        return is_log if part == "inter" else not is_log and bool(known), len(known)

    with as_data_errors(f"{name}, a damaged xlsx file"):
        sheets = openpyxl.load_workbook(
            io.BytesIO(content), read_only=True, data_only=True
        ).worksheets
        for each in sheets:
            each.reset_dimensions()  # some writers state them wrongly
        sheet = max(sheets, key=suitability) if wanted is None else _named(sheets, wanted, name)
        rows = [
            [_cell_text(cell) for cell in row]
            for row in sheet.values
            if any(cell is not None for cell in row)
        ]
    others = [each.title for each in sheets if each is not sheet]
    if others and wanted is None:
        option = "sheet= or --sheet" if part == "inter" else f"--{part}s-sheet, or sheet="
        warn(
            f"read the sheet {sheet.title!r} of {name}, and not {quote_values(others)}: "
            f"choose with {option}"
        )
    width = max(map(len, rows), default=0)
    require_memory(len(rows) * width * 16, f"reading {name}", "clear its stray cells", DataError)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(row + [None] * (width - len(row)) for row in rows)
    return b"sep=,\n" + text.getvalue().encode() if rows else b""


def _named(sheets: list[Any], wanted: str, name: str) -> Any:
    """Return the sheet of this title, in any case."""
    for sheet in sheets:
        if sheet.title.strip().casefold() == str(wanted).strip().casefold():
            return sheet
    titles = [sheet.title for sheet in sheets]
    raise DataError(f"{name} has no sheet {wanted!r}: {suggestion(wanted, titles)}")
