"""Reading delimited text: finding the separator and the header, then parsing with pyarrow."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mindrec.errors import DataError, quote_values
from mindrec.io.columns import Table, plain
from mindrec.limits import MAX_COLUMNS, MAX_LINE_BYTES

SAMPLE_LINES = 200
HEADER_SEARCH_LINES = 30
ABOVE_TABLE = "line above the table"
BELOW_TABLE = "line below the table"
_MAX_FOOTER_LINES = 5
CUT_OFF = "cut-off last line"

# ASCII's unit separator stands in for "::", since pyarrow takes only one character. Real text
# never holds it. Files that use "::" don't quote their cells.
_DOUBLE_COLON = "\x1f"
SEPARATORS = ("\t", _DOUBLE_COLON, ";", ",", "|", " ")

# Templates of regular expressions. `edge` is what ends a cell: the separator and the line feed.
# `not` is what a quoted cell may not hold.
_QUOTED_CELL = rb'"(?:[^"%(not)b]++|"")*+" *+(?![^%(edge)b])'
# Text in which every quote that opens a cell also closes it properly.
_WELL_QUOTED = rb'(?:[^"]++|(?<=[^%(edge)b])"|' + _QUOTED_CELL + b")*+"

# Exporters protect a cell from spreadsheets as ="0123", or with a ' before text that would run as
# a formula or lose its digits. mindrec's own files have the second form.
_PROTECTED = r"""^="([^"]*)"$|^'('*[-=+@\t\n]|\d[^\s']*$)"""

IsName = Callable[[object], bool]


def read_delimited(name: str, content: bytes, is_name: IsName) -> Table:
    """Parse delimited text into a table whose cells are all text.

    Args:
        name: The file's name, for messages.
        content: UTF-8 with plain line feeds.
        is_name: Tells whether a cell is a known column name, which marks its row as the header.
    """
    content, separator = _find_separator(content, is_name)
    content = _with_standard_quotes(content, separator)
    lines = _sample(content)
    rows = [_cells(line, separator) for line in lines]
    first, has_header = _find_start(rows, is_name)
    lines_above = first + has_header
    header = rows[first] if has_header else []
    width = _table_width(header, rows[lines_above:]) or len(rows[first])
    if width > MAX_COLUMNS:
        raise DataError(f"{name} has {width:,} columns, more than the limit of {MAX_COLUMNS:,}")
    names = [header[at] if at < len(header) and header[at] else str(at) for at in range(width)]
    left_out = Counter({ABOVE_TABLE: sum(any(row) for row in rows[:first])})

    start = sum(len(line.encode()) + 1 for line in lines[:lines_above])
    end = len(content)
    if footer := _footer(content, start, separator, width):
        left_out[BELOW_TABLE] = sum(any(_cells(line.decode(), separator)) for line in footer)
        end -= len(b"\n".join(footer))
    elif _ends_in_partial_row(content, start, separator, width):
        left_out[CUT_OFF] = 1
        end = content.rfind(b"\n") + 1
    open_ended = not content.endswith(b"\n", 0, end)
    body: bytes | memoryview = memoryview(content)[start:end]
    if separator != _DOUBLE_COLON and b'"' in content:
        spaced = separator + " " in lines[first]
        body = _escape_stray_quotes(name, bytes(body) + b"\n", separator.encode(), width, spaced)
    data = _parse(name, body, separator, width, lines_above).rename_columns(names)
    if b"'" in content or b"=" in content:
        data = pa.table([_unprotected(column) for column in data.columns], names)
    return Table(name, data, has_header, open_ended=open_ended, left_out=left_out)


def _unprotected(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not any(pc.any(pc.starts_with(column, mark)).as_py() for mark in "'="):
        return column
    return pc.replace_substring_regex(column, _PROTECTED, r"\1\2", max_replacements=1)


def _find_separator(content: bytes, is_name: IsName) -> tuple[bytes, str]:
    """Return the content, rewritten so that one character separates cells, and that character."""
    if declared := re.match(rb"sep=([ -~\t])\n", content):
        # Excel's declaration becomes an empty line, so that messages give the right row numbers.
        content = content[declared.end() - 1 :]
        separator = declared[1].decode()
    else:
        lines = _sample(content)
        if sum("::" in line for line in lines) > 0.8 * sum(bool(line.strip()) for line in lines):
            content = content.replace(b"::", _DOUBLE_COLON.encode())
            lines = _sample(content)
        separator = max(SEPARATORS, key=lambda each: _regularity(lines, each))
        if separator == " " and _is_one_column(lines, is_name):
            separator = "\t"
    if separator != " ":
        return content, separator
    content = re.sub(rb"(?m)^ +| +$|(?<= ) +", b"", content)
    rows = [line.split(" ") for line in _sample(content) if line]
    width = _usual_width(rows)
    is_ragged = sum(len(row) != width for row in rows) > len(rows) / 3
    if is_ragged and not any(map(is_name, rows[0])):
        # Lines of many lengths, without a header, are `user item item ...`.
        return b"user\titems\n" + re.sub(rb"(?m)^(\S+) ?", rb"\1\t", content), "\t"
    return content, separator


def _is_one_column(lines: list[str], is_name: IsName) -> bool:
    """Return whether the spaces in a file are within a single column's name, such as "Item Id"."""
    lines = [line.strip() for line in lines if line.strip()]
    spaced = [line for line in lines if " " in line]
    if any(map(is_name, spaced[:HEADER_SEARCH_LINES])) or any(map(is_name, lines[:1])):
        return True
    only_header_has_spaces = len(lines) > 1 and spaced == lines[:1]
    return only_header_has_spaces and not re.search(r"\d", lines[0])


def _with_standard_quotes(content: bytes, separator: str) -> bytes:
    """Remove spaces before quoted cells, and double the quotes that a backslash escapes."""
    mark = re.escape(separator.encode())
    if separator != " " and re.search(mark + b' +"', "\n".join(_sample(content)).encode()):
        content = re.sub(rb'(?<![^%b\n]) *+("(?:[^"]++|"")*+")' % mark, rb"\1", content)
    if separator == _DOUBLE_COLON or b"\\" not in content or b'\\"' not in content:
        return content
    if re.fullmatch(_WELL_QUOTED % {b"edge": mark + b"\n", b"not": b""}, content):
        return content  # the backslashes are text, as in "C:\"
    return re.sub(rb'\\([\\"])', lambda escape: escape[1].replace(b'"', b'""'), content)


def _table_width(header: list[str], rows: list[list[str]]) -> int:
    """Count the columns. Some exports end only the rows, or only the header, with a separator."""
    width = _usual_width(rows)
    if not header:
        return width
    if width == len(header) + 1 and not any(row[-1] for row in rows if len(row) == width):
        return width
    if width == len(header) - 1 and not header[-1]:
        return width
    return len(header)


def _footer(content: bytes, start: int, separator: str, width: int) -> list[bytes]:
    """Return the last lines, if an empty row sets them off and they are much shorter than rows."""
    lines = content[max(start, len(content) - 2**12) :].split(b"\n")[1:][-_MAX_FOOTER_LINES - 1 :]
    rows = [_cells(line.decode(), separator) for line in lines]
    for at, row in enumerate(rows):
        below = [each for each in rows[at:] if any(each)]
        # An odd number of quotes would close a cell that has the empty line within it.
        is_own = b"".join(lines[at:]).count(b'"') % 2 == 0
        if not any(row) and below and is_own and all(len(each) < width / 2 for each in below):
            return lines[at:]
    return []


def _ends_in_partial_row(content: bytes, start: int, separator: str, width: int) -> bool:
    """Return whether a last line without a line break lacks cells or a closing quote."""
    last = content.rfind(b"\n") + 1
    tail = content[last:]
    if last < start or not tail.strip():
        return False
    if separator != _DOUBLE_COLON and tail.count(b'"') % 2:
        if content.count(b'"', start) % 2 == 0:
            return False  # the quote closes a cell that began on an earlier line
        if re.search(b'(^|%b)"[^"]*$' % re.escape(separator.encode()), tail):
            return True
    return len(_cells(tail.decode(), separator)) < width


def _sample(content: bytes) -> list[str]:
    lines = islice(io.BytesIO(content), SAMPLE_LINES)
    return [line.decode().removesuffix("\n") for line in lines] or [""]


def _cells(line: str, separator: str) -> list[str]:
    quoted = '"' in line and separator != _DOUBLE_COLON
    try:
        cells = (
            next(csv.reader([line], delimiter=separator), []) if quoted else line.split(separator)
        )
    except (csv.Error, ValueError):  # a cell past the csv module's own size limit
        cells = re.sub(r'"[^"]*"', "text", line).split(separator)
    return [cell.strip() for cell in cells]


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(row) for row in rows if any(row))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _regularity(lines: list[str], separator: str) -> float:
    """Score a separator by how many lines it splits into the same number of cells."""
    rows = [_cells(line, separator) for line in lines if separator in line]
    rows = [row for row in rows if len(row) > 1]
    width = _usual_width(rows)
    count = sum(len(row) == width for row in rows) + len(rows) / 2
    # Spaces also occur inside cells, so they count for less.
    return count / 4 if separator == " " else count


def _find_start(rows: list[list[str]], is_name: IsName) -> tuple[int, bool]:
    """Return the number of the table's first line, and whether that line is a header."""
    width = _usual_width(rows)
    head = rows[:HEADER_SEARCH_LINES]
    # A title above the table has fewer cells than the table's rows.
    full = [
        at
        for at, row in enumerate(head)
        if len(row) >= width - 1 and sum(map(bool, row)) >= min(2, width)
    ]
    known = {at: sum(map(is_name, row)) for at, row in enumerate(head) if any(row)}
    best = max(known, key=lambda at: (known[at], sum(map(bool, head[at]))), default=0)
    names_an_id = any(plain(cell).endswith(("id", "sku")) for cell in head[best] if is_name(cell))
    if names_an_id or known.get(best, 0) >= 2 or (known.get(best) and best in full[:1]):
        return best, True

    # Without known names, a header is recognised by a word above a column of numbers or dates.
    first = next((at for at in full if len(head[at]) == width), next(iter(known), 0))
    below = [row for row in rows[first + 1 :] if len(row) == width and any(row)]
    if not below or any(re.fullmatch(r"[\d.]+", cell) for cell in rows[first]):
        return first, False
    words = [at for at, cell in enumerate(rows[first][:width]) if re.match(r"(?![-+.]?\d).", cell)]
    number_or_date = re.compile(r"[-+]?\d[-+\d.:/TZ ]*")
    return first, any(all(number_or_date.fullmatch(row[at]) for row in below) for at in words)


def _escape_stray_quotes(
    name: str, body: bytes, separator: bytes, width: int, spaced: bool
) -> bytes:
    """Keep the quotes of a cell such as `"odd" one`, and refuse quotes that would swallow rows.

    `spaced` says that the file puts a space after each separator.
    """
    edge = re.escape(separator) + b"\n"
    well_quoted = _WELL_QUOTED % {b"edge": edge, b"not": b"\n"}
    multiline_cell = _QUOTED_CELL % {b"edge": edge, b"not": b""}
    stray_cell = rb'"(?:[^"\n]*")?[^%b]*' % edge

    def swallows_rows(match: re.Match[bytes]) -> bool:
        # Prose seldom has a row's number of commas on every line, and puts spaces after them.
        start = body.rfind(b"\n", 0, match.end(1)) + 1
        lines = body[start : body.find(b"\n", match.end())].split(b"\n")
        widths = {line.count(separator) + 1 for line in lines if line.strip()}
        return widths == {width} and (spaced or separator + b" " not in match[2])

    def escape(match: re.Match[bytes]) -> bytes:
        before, multiline, stray = match.groups(b"")
        is_unclosed = stray.count(b'"') == 1 and separator != b"\t"
        if is_unclosed or (multiline and swallows_rows(match)):
            raise DataError(
                f"{name} has a quote that is never closed in its row, at "
                f"{quote_values([(multiline or stray).decode()])}: "
                'write a quote as "" inside a quoted cell, or join the lines if they are one cell'
            )
        return before + (b'"%b"' % stray.replace(b'"', b'""') if stray else multiline)

    return re.sub(b"(%b)(?:(%b)|(%b))?" % (well_quoted, multiline_cell, stray_cell), escape, body)


def _parse(
    name: str, body: bytes | memoryview, separator: str, width: int, lines_above: int
) -> pa.Table:
    schema = pa.schema((str(at), pa.string()) for at in range(width))
    if not body:
        return schema.empty_table()
    faults = []

    def on_wrong_width(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.replace(separator, "").strip():
            return "skip"
        faults.append(
            f"{name}, row {row.number + lines_above}: expected {width} cells, "
            f"found {row.actual_columns} in {quote_values([row.text])}; fix or remove that row"
        )
        return "error"

    # pyarrow knows a faulty row's number only when it reads with one thread.
    read = pyarrow.csv.ReadOptions(
        column_names=schema.names, block_size=MAX_LINE_BYTES + 1, use_threads=False
    )
    parse = pyarrow.csv.ParseOptions(
        delimiter=separator, newlines_in_values=True, invalid_row_handler=on_wrong_width
    )
    parse.quote_char = separator != _DOUBLE_COLON and '"'
    convert = pyarrow.csv.ConvertOptions(column_types=schema)
    try:
        return pyarrow.csv.read_csv(pa.BufferReader(body), read, parse, convert)
    except ValueError as error:
        message = faults[0] if faults else f"can't parse {name}: {str(error)[:200]}"
        raise DataError(message) from error
