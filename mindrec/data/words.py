"""The words of titles."""

import pyarrow as pa

MAX_WORDS = 24
# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Python's \w leaves out accents and Indic vowel signs, and would cut words at them.
_LETTER = f"(?:[^\\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0dff])"
# Scripts without spaces give every pair of characters. The look-ahead lets the pairs overlap.
_WORD = f"(?=([{_UNSPACED}]{{1,2}}|(?<!{_LETTER}){_LETTER}{{2,}}))"


def words_of(titles: pa.Array) -> pa.Array:
    """Each title's first distinct words, in lower case."""
    from sklearn.feature_extraction.text import CountVectorizer  # slow to import

    analyse = CountVectorizer(token_pattern=_WORD).build_analyzer()
    words = [list(dict.fromkeys(analyse(title or "")))[:MAX_WORDS] for title in titles.to_pylist()]
    return pa.array(words, pa.list_(pa.string()))
