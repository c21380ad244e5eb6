"""Item and user features: from a loose frame to a typed table, and from there to arrays."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.events import as_frame
from mindrec.data.ids import Vocabulary, canonical_text
from mindrec.data.sequences import Sequences
from mindrec.data.text import encoder_of
from mindrec.errors import DataError, quote_values
from mindrec.limits import MAX_VALUES_PER_CELL, require_memory

MAX_WORDS = 24
# The column in which the items' features keep what `text_model` made of their titles.
TEXT_VECTORS = "mindrec:text"
_WEB_ADDRESS = r"(?i)^(https?:)?//|^www\."
_TITLE_NAMES = re.compile(
    r"(?i)((line[ _]?item|item|product|movie|article|listing|post)[ _-]?)?(title|name|description)"
    "|(artikel|produkt)?(bezeichnung|name)|titel|商品名"
)
# These say whether an item is on offer, and nothing of what it is like. Any other column that keeps
# changing is found by its changes.
_RULE_NAMES = re.compile(r"(?i)available|published|(in[ _-]?)?stock|inventory|availability")
# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Python's \w leaves out accents and the vowel signs of Hebrew, Arabic and Indic scripts, and so
# would cut words at them.
_MARKS = (
    "\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u064b-\u065f\u0670"
    "\u0900-\u0963\u0966-\u0dff"
)
_LETTER = f"(?:[^\\W{_UNSPACED}]|[{_MARKS}])"
# Scripts without spaces give every pair of characters. The look-ahead lets the pairs overlap.
_WORD = f"(?=([{_UNSPACED}]{{1,2}}|(?<!{_LETTER}){_LETTER}{{2,}}))"


def words_of(titles: pa.Array) -> pa.Array:
    """Returns each title's first distinct words, in lower case and in one Unicode form."""
    find_words = re.compile(_WORD).findall
    texts = (unicodedata.normalize("NFKC", title or "") for title in titles.to_pylist())
    words = [list(dict.fromkeys(find_words(text.lower())))[:MAX_WORDS] for text in texts]
    return pa.array(words, pa.list_(pa.string()))


# A column's Arrow type says what kind of feature it is.
TITLE = pa.string()
CATEGORIES = pa.list_(pa.string())
NUMBER = pa.float64()
VECTOR = pa.list_(pa.float32())


class Encoded(NamedTuple):
    """Features as the arrays that the network reads.

    `tokens` and their `weights` are `[rows, slots]`, padded with weight 0. `numbers` is
    `[rows, width]`, standardised.
    """

    tokens: np.ndarray
    weights: np.ndarray
    numbers: np.ndarray


def is_title_column(name: str) -> bool:
    """Tells whether a column's name says that it holds the items' titles or descriptions."""
    return _TITLE_NAMES.fullmatch(name.strip(" *")) is not None


def is_for_rules_only(name: str) -> bool:
    """Tells whether a column's name says that the network must not read it."""
    return _RULE_NAMES.fullmatch(name) is not None


def title_column(names: Iterable[str]) -> str | None:
    """Returns the column that names the items, if any does. A description is the last choice."""
    titles = filter(is_title_column, names)
    return min(titles, key=lambda name: "description" in name.lower(), default=None)


def check_features(frame: Any, key: str, name: str = "") -> pd.DataFrame:
    """Checks that a table has one row for each id in its column `key`, and cleans those ids."""
    name = name or f"{key.removesuffix('_id')}_features"
    frame = as_frame(frame, name, key)
    ids = frame[key]
    if ids.duplicated().any():
        repeated = quote_values(ids[ids.duplicated()].tolist())
        raise DataError(f"{name} has several rows for {key} {repeated}: keep one each")
    return frame


@dataclass(frozen=True, eq=False)
class Features:
    """A table of features with a row for each code of a vocabulary, null where nothing is known.

    `tokens` and `scales` only grow, so that trained weights stay valid when rows are added.

    Attributes:
        tokens: The category values that have an embedding, as "column=value".
        scales: Each numeric column's centre and spread.
        words: Whether a title counts as a list of its words.
        text_model: The sentence encoder that embeds the titles, or "".
        churn: How much updates have found each column to change; see `catalogue_features`.
    """

    rows: int = 0
    columns: dict[str, pa.Array] = field(default_factory=dict)
    tokens: list[str] = field(default_factory=list)
    scales: dict[str, tuple[list[float], list[float]]] = field(default_factory=dict)
    words: bool = False
    text_model: str = ""
    churn: dict[str, float] = field(default_factory=dict)

    def merged(self, frame: pd.DataFrame | None, key: str, vocabulary: Vocabulary) -> "Features":
        """Adds rows for all of `vocabulary`, and overwrites the cells that a checked frame has."""
        source = np.full(len(vocabulary), -1)
        source[: self.rows] = np.arange(self.rows)
        columns = self.take(source).columns
        if frame is not None:
            codes = vocabulary.codes(frame[key])
            source = np.arange(len(vocabulary))
            source[codes[codes >= 0]] = len(vocabulary) + np.flatnonzero(codes >= 0)
            for name in frame.columns.drop(key):
                old = columns.get(name)
                new = _typed(frame[name], None if old is None else old.type)
                old = pa.nulls(len(vocabulary), new.type) if old is None else old
                columns[name] = pa.concat_arrays([old.cast(new.type), new]).take(source)
        return replace(self, rows=len(vocabulary), columns=columns)

    def take(self, rows: np.ndarray) -> "Features":
        """Returns some rows; -1 gives an empty one."""
        index = pa.array(rows, pa.int64(), mask=rows < 0)
        columns = {name: column.take(index) for name, column in self.columns.items()}
        return replace(self, rows=len(rows), columns=columns)

    def require_known_columns(self, frame: pd.DataFrame, key: str) -> None:
        """Refuses a frame with columns that the network has no weights for."""
        new = [name for name in frame.columns.drop(key) if name not in self.columns]
        if new:
            raise DataError(
                f"the model was fitted without the features {quote_values(new)}: "
                "drop them, or fit again"
            )

    def texts(self) -> pa.Array:
        """Returns each row's title and description as one text, which may be empty."""
        titles = [column for column in self.columns.values() if column.type == TITLE]
        parts = [column.fill_null("") for column in titles] or [pa.repeat("", self.rows)]
        return pc.utf8_trim_whitespace(pc.binary_join_element_wise(*parts, " "))

    def embedded(self, is_wanted: np.ndarray | bool = True) -> "Features":
        """Has the `text_model`, if there is one, embed those wanted texts that lack a vector."""
        if not self.text_model:
            return self
        texts = self.texts()
        known = self.columns.get(TEXT_VECTORS, pa.nulls(self.rows, VECTOR)).cast(VECTOR)
        is_missing = np.asarray(pc.and_(known.is_null(), pc.not_equal(texts, ""))) & is_wanted
        if not is_missing.any():
            return self
        matrix = encoder_of(self.text_model).encode(texts.filter(is_missing).to_pylist())
        new = pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1]).cast(VECTOR)
        source = np.where(is_missing, self.rows + is_missing.cumsum() - 1, np.arange(self.rows))
        vectors = pa.concat_arrays([known, new]).take(source)
        return replace(self, columns=self.columns | {TEXT_VECTORS: vectors})

    def fitted(self) -> "Features":
        """Adds tokens for the category values that rows share, and scales for numeric columns."""
        tokens = dict.fromkeys(self.tokens)
        scales = dict(self.scales)
        for name, column in self.token_columns.items():
            counts = pc.value_counts(column.flatten())
            # A value that only one row has is just another id.
            shared = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
            # Items that share an image or a link don't form a category.
            shared = shared.filter(pc.invert(pc.match_substring_regex(shared, _WEB_ADDRESS)))
            tokens |= dict.fromkeys(f"{name}={value}" for value in shared.to_pylist())
        for name, column in self.columns.items():
            if column.type in (NUMBER, VECTOR) and name not in scales:
                values = np.ma.masked_invalid(_matrix(name, column, None))
                spread = values.std(axis=0).filled(0) * values.shape[1] ** 0.5
                scales[name] = (
                    values.mean(axis=0).filled(0).tolist(),
                    np.where(spread > 0, spread, 1).tolist(),
                )
        return replace(self, tokens=list(tokens), scales=scales)

    @cached_property
    def encoded(self) -> Encoded:
        """The table as arrays for the network."""
        rows = [np.zeros(0, np.int64)]
        tokens = [np.zeros(0, np.int32)]
        weights = [np.zeros(0, np.float32)]
        for name, column in self.token_columns.items():
            labels = pc.binary_join_element_wise(name, column.flatten(), "=")
            codes = pc.index_in(labels, self._token_array).fill_null(-1).to_numpy()
            parents = pc.list_parent_indices(column).to_numpy()
            known = codes >= 0
            rows.append(parents[known])
            tokens.append(codes[known])
            # A cell's values are averaged. A long title's mean would be tiny next to the id's
            # embedding, so its words are divided only by the root of their number.
            power = -0.5 if self.columns[name].type == TITLE else -1.0
            weights.append((np.bincount(parents)[parents[known]] ** power).astype(np.float32))
        # Entry 0 is the padding.
        owners = np.concatenate(rows)
        entries = Sequences.from_pairs(owners, np.arange(1, len(owners) + 1), self.rows)
        width = int(entries.lengths.max(initial=0))
        require_memory(
            self.rows * width * 24, "the feature table", "shorten its longest lists", DataError
        )
        slots = entries.padded(width)
        numbers = [np.zeros((self.rows, 0))]
        for name, (centre, spread) in self.scales.items():
            standard = (_matrix(name, self.columns[name], len(centre)) - centre) / spread
            # Missing values take the mean, and an outlier can't drown the other features.
            numbers.append(np.nan_to_num(standard).clip(-5, 5))
        return Encoded(
            np.concatenate([[0], *tokens]).astype(np.int32)[slots],
            np.concatenate([[0], *weights]).astype(np.float32)[slots],
            np.concatenate(numbers, axis=1, dtype=np.float32),
        )

    @cached_property
    def _token_array(self) -> pa.Array:
        return pa.array(self.tokens, pa.string())

    @property
    def category_columns(self) -> list[str]:
        return [name for name, column in self.columns.items() if column.type == CATEGORIES]

    @cached_property
    def label_columns(self) -> list[str]:
        """The category columns whose values can be shown as labels: those without web addresses."""
        return [
            name
            for name in self.category_columns
            if not pc.any(
                pc.match_substring_regex(self.columns[name].flatten(), _WEB_ADDRESS)
            ).as_py()
        ]

    @property
    def token_columns(self) -> dict[str, pa.Array]:
        """The columns whose values have embeddings, as lists."""
        return {
            name: column if column.type == CATEGORIES else words_of(column)
            for name, column in self.columns.items()
            if column.type == CATEGORIES or (self.words and column.type == TITLE)
        }


def as_arrow(column: pd.Series) -> pa.Array:
    """Converts a column to Arrow in its own type, or to text if its cells' types differ."""
    try:
        values = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        values = pa.array([cell_text(cell) for cell in column], pa.string())
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def as_lists(values: pa.Array) -> pa.Array:
    """Splits each cell at | into a list of texts."""
    text = pc.replace_substring_regex(values.cast(pa.string()), r"^[\s|]+|[\s|]+$", "")
    return pc.split_pattern_regex(pc.if_else(pc.equal(text, ""), None, text), r"\s*\|[\s|]*")


def _typed(column: pd.Series, kind: pa.DataType | None) -> pa.Array:
    return as_feature(str(column.name), as_arrow(column), kind)


def as_feature(name: str, values: pa.Array, kind: pa.DataType | None) -> pa.Array:
    """Converts cells to `kind`, or to the kind of feature that they suggest."""
    if pa.types.is_timestamp(values.type):
        moments = values.to_numpy(zero_copy_only=False)
        seconds = (moments - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        values = pa.array(seconds, from_pandas=True)
    is_list = hasattr(values.type, "value_field")
    if kind is None:
        kind = _suggested_kind(name, values.type)
    try:
        if values.null_count == len(values):
            return pa.nulls(len(values), kind)
        if kind == CATEGORIES and not is_list:
            values = as_lists(values)
        values = values.cast(kind, safe=False)
    except pa.ArrowException as error:
        raise DataError(f"can't use the feature {name!r} as {kind}: {error}") from error
    if kind == CATEGORIES:
        longest = pc.max(pc.list_value_length(values)).as_py() or 0
        if longest > MAX_VALUES_PER_CELL:
            raise DataError(
                f"the feature {name!r} has a cell with more than {MAX_VALUES_PER_CELL} values: "
                "shorten it"
            )
    if kind in (NUMBER, VECTOR):
        numbers = values.flatten() if kind == VECTOR else values
        if pc.any(pc.is_inf(numbers)).as_py():
            raise DataError(
                f"the feature {name!r} holds an infinite value: replace it, or leave the cell empty"
            )
    return values


def _suggested_kind(name: str, given: pa.DataType) -> pa.DataType:
    """Chooses a column's kind of feature. Floats are numbers, and integers are categories."""
    is_list = hasattr(given, "value_field")
    if is_title_column(name) and not is_list:
        return TITLE
    inner = given.value_type if is_list else given
    if pa.types.is_floating(inner) or pa.types.is_decimal(inner):
        return VECTOR if is_list else NUMBER
    return CATEGORIES


def describe_feature(column: pd.Series, of: str) -> str:
    """Says in a few words what a model makes of a column of "item" or "user" features."""
    name = str(column.name)
    given = as_arrow(column).type
    if of == "item" and is_for_rules_only(name):
        is_dated = pa.types.is_temporal(given)
        return "the date from which it is listed" if is_dated else "an attribute, for rules only"
    if pa.types.is_temporal(given):
        return "a date"
    values = _typed(column, None)
    if values.type != CATEGORIES:
        return {TITLE: "words", NUMBER: "a number", VECTOR: "a vector"}[values.type]
    count = len(Features(len(values), {name: values}).fitted().tokens)
    if not count:
        return "text that no two rows share, so it is not learned"
    has_several = len(values.flatten()) > len(values.drop_null())
    return f"{'several categories' if has_several else 'a category'} (values learned: {count:,})"


def cell_text(cell: Any) -> str | None:
    """Writes any cell as text, a list as `a|b`. A missing cell gives None."""
    is_list = pd.api.types.is_list_like(cell)
    if not is_list and pd.isna(cell):
        return None
    text = "|".join(map(canonical_text, cell)) if is_list else canonical_text(cell)
    return text.encode(errors="replace").decode()  # half of a surrogate pair can't be stored


def _matrix(name: str, column: pa.Array, width: int | None) -> np.ndarray:
    """Returns a numeric column as `[rows, width]`, with NaN where a value is missing."""
    if column.type == NUMBER:
        return column.to_numpy(zero_copy_only=False)[:, None]
    sizes = set(pc.list_value_length(column).drop_null().unique().to_pylist())
    if width:
        sizes.add(width)
    if len(sizes) > 1:
        raise DataError(
            f"the vectors in the feature {name!r} differ in length: {quote_values(sorted(sizes))}"
        )
    matrix = np.full((len(column), max(sizes, default=0)), np.nan, np.float32)
    present = column.is_valid().to_numpy(zero_copy_only=False)
    matrix[present] = (
        column.flatten().to_numpy(zero_copy_only=False).reshape(present.sum(), matrix.shape[1])
    )
    return matrix
