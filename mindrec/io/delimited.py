"""Delimited text: finding the separator and the header, then parsing with pyarrow."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mindrec.errors import DataError, listing
from mindrec.io.names import plain
from mindrec.limits import MAX_COLUMNS, MAX_LINE_BYTES

SEPARATORS = ("\t", "\x1f", ";", ",", "|", " ")
SAMPLE_LINES = 200
HEADER_SEARCH_LINES = 30
CUT_OFF = "cut-off last line"


@dataclass
class Table:
    """One file's rows. `open_ended` means that no line break follows the last one, so it may be cut short."""

    name: str
    data: pa.Table
    has_header: bool = True
    is_text: bool = True
    open_ended: bool = False
    left_out: Counter[str] = field(default_factory=Counter)


def read_delimited(name: str, content: bytes, header_words: set[str]) -> Table:
    """`content` is UTF-8 with plain line feeds. A row that holds one of `header_words` is the header."""
    skipped = 0
    if declared := re.match(rb"sep=([ -~\t])\n", content):
        content, skipped = content[declared.end() :], 1
    lines = _sample(content)
    if not declared and sum("::" in line for line in lines) > 0.8 * sum(bool(line.strip()) for line in lines):
        # pyarrow takes one character; ASCII's unit separator never occurs in real text.
        content = content.replace(b"::", b"\x1f")
        lines = _sample(content)
    separator = declared[1].decode() if declared else max(SEPARATORS, key=lambda each: _regularity(lines, each))
    quoted = separator != "\x1f"
    if separator == " ":
        content = re.sub(rb"(?m)^ +| +$|(?<= ) +", b"", content)
        lines = _sample(content)
        if _has_item_lists(lines, header_words):
            content = b"user\titems\n" + re.sub(rb"(?m)^(\S+) ?", rb"\1\t", content)
            return read_delimited(name, content, header_words | {"items"})
    elif re.search(re.escape(separator) + ' +"', "\n".join(lines)):
        content = re.sub(b"(?<=" + re.escape(separator.encode()) + b') +"', b'"', content)
        lines = _sample(content)
    rows = [_cells(line, separator, quoted) for line in lines]
    first, has_header = _find_start(rows, header_words)
    width = _usual_width(rows[first + has_header :]) or len(rows[first])
    header = rows[first] if has_header else []
    if has_header and not (
        width == len(header) + 1 and not any(row[-1] for row in rows[first + 1 :] if len(row) == width)
    ):
        # Some exports end only the header with a separator.
        width = width if width == len(header) - 1 and not header[-1] else len(header)
    if width > MAX_COLUMNS:
        raise DataError(f"{name} has {width:,} columns, more than the limit of {MAX_COLUMNS:,}")
    names = [header[at] if at < len(header) and header[at] else str(at) for at in range(width)]
    left_out = Counter({"line above the table": sum(any(row) for row in rows[:first])})
    start = sum(len(line.encode()) + 1 for line in lines[: first + has_header])
    end, open_ended = len(content), not content.endswith(b"\n")
    if open_ended and (last := content.rfind(b"\n") + 1) >= start and (tail := content[last:].decode()).strip():
        unclosed = quoted and tail.count('"') % 2 and re.search(f'(^|{re.escape(separator)})"[^"]*$', tail)
        continues_a_cell = quoted and tail.count('"') % 2 and content.count(b'"', start) % 2 == 0
        if not continues_a_cell and (unclosed or len(_cells(tail, separator, quoted)) < width):
            left_out[CUT_OFF], end, open_ended = 1, last, False
    body = pa.py_buffer(content)[min(start, end) : end]
    data = _parse(name, body, separator, quoted, width, skipped + first + has_header)
    return Table(name, data.rename_columns(names), has_header, open_ended=open_ended, left_out=left_out)


def _sample(content: bytes) -> list[str]:
    return [line.decode().removesuffix("\n") for line in islice(io.BytesIO(content), SAMPLE_LINES)] or [""]


def _cells(line: str, separator: str, quoted: bool = True) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator), []) if quoted and '"' in line else line.split(separator)
    except (csv.Error, ValueError):  # a cell past the csv module's own size limit
        cells = re.sub(r'"[^"]*"', "text", line).split(separator)
    return [cell.strip() for cell in cells]


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(row) for row in rows if any(row))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _regularity(lines: list[str], separator: str) -> float:
    """How many lines split into the same number of cells. Spaces occur everywhere, so they count for little."""
    rows = [row for line in lines if len(row := _cells(line, separator)) > 1]
    width = _usual_width(rows)
    count = sum(len(row) == width for row in rows) + len(rows) / 2
    return count / 4 if separator == " " else count


def _has_item_lists(lines: list[str], header_words: set[str]) -> bool:
    """Whether these are `user item item ...` lines of many lengths."""
    rows = [line.split(" ") for line in lines if line]
    ragged = sum(len(row) != _usual_width(rows) for row in rows) > len(rows) / 3
    return ragged and not any(plain(cell) in header_words for cell in rows[0])


def _find_start(rows: list[list[str]], header_words: set[str]) -> tuple[int, bool]:
    """The table's first line, and whether it is a header."""
    width, head = _usual_width(rows), rows[:HEADER_SEARCH_LINES]
    full = [at for at, row in enumerate(head) if len(row) >= width - 1 and sum(map(bool, row)) >= min(2, width)]
    known = {at: sum(plain(cell) in header_words for cell in row) for at, row in enumerate(head) if any(row)}
    best = max(known, key=lambda at: (known[at], sum(map(bool, head[at]))), default=0)
    names_an_id = any(plain(cell).endswith("id") for cell in head[best] if plain(cell) in header_words)
    if names_an_id or known.get(best, 0) >= 2 or (known.get(best) and best in full[:1]):
        return best, True
    first = next((at for at in full if len(head[at]) == width), next(iter(known), 0))
    below = [row for row in rows[first + 1 :] if len(row) == width and any(row)]
    # A header has words above a column of numbers or dates.
    has_header = any(
        cell
        and not re.match(r"[-+.]?\d", cell)
        and below
        and all(re.fullmatch(r"[-+]?\d[-+\d.:/TZ ]*", row[at]) for row in below)
        for at, cell in enumerate(rows[first][:width])
    )
    return first, has_header and not any(re.fullmatch(r"[\d.]+", cell) for cell in rows[first])


def _parse(name: str, body: pa.Buffer, separator: str, quoted: bool, width: int, lines_above: int) -> pa.Table:
    names, faults = [str(at) for at in range(width)], []
    if not body.size:
        return pa.table({column: pa.array([], pa.string()) for column in names})

    def on_wrong_width(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.replace(separator, "").strip():
            return "skip"
        faults.append(row)
        return "error"

    try:
        # One thread, so that a faulty row has a number.
        data = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names, block_size=MAX_LINE_BYTES + 1, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char='"' if quoted else False,
                newlines_in_values=quoted,
                invalid_row_handler=on_wrong_width,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except (pa.ArrowInvalid, ValueError) as error:
        if not faults:
            raise DataError(f"can't parse {name}: {str(error)[:200]}") from error
        raise DataError(
            f"{name}, row {faults[0].number + lines_above}: expected {width} cells, found {faults[0].actual_columns} "
            f"in {listing([faults[0].text])}; fix or remove that row"
        ) from error
    if any(pc.any(pc.match_substring(column, "\n")).as_py() for column in data.columns):
        _require_closed_quotes(name, body, separator)
    return data


def _require_closed_quotes(name: str, body: pa.Buffer, separator: str) -> None:
    """A stray quote would silently swallow the rows after it into one cell."""
    edge = re.escape(separator.encode()) + rb"\n"
    # Each match is a cell that opens with a quote; the group is its proper end.
    for cell in re.finditer(
        rb'(?<![^%b])"[^"]*+(?:""[^"]*+)*+(" *(?![^%b]))?' % (edge, edge), memoryview(body).cast("B")
    ):
        if cell[1] is None and b"\n" in cell[0]:
            raise DataError(
                f"{name} has a quote that is never closed, at {listing([cell[0][:50].decode(errors='ignore')])}"
            )
