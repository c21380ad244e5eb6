"""The words of titles."""

import unicodedata

import pyarrow as pa

MAX_WORDS = 24
# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Python's \w leaves out accents and the vowel signs of Hebrew, Arabic and Indic scripts, and would cut words at them.
_MARKS = "\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u064b-\u065f\u0670\u0900-\u0963\u0966-\u0dff"
_LETTER = f"(?:[^\\W{_UNSPACED}]|[{_MARKS}])"
# Scripts without spaces give every pair of characters. The look-ahead lets the pairs overlap.
_WORD = f"(?=([{_UNSPACED}]{{1,2}}|(?<!{_LETTER}){_LETTER}{{2,}}))"


def words_of(titles: pa.Array) -> pa.Array:
    """Each title's first distinct words, in lower case and in one Unicode form."""
    from sklearn.feature_extraction.text import CountVectorizer  # slow to import

    analyse = CountVectorizer(token_pattern=_WORD).build_analyzer()
    texts = (unicodedata.normalize("NFKC", title or "") for title in titles.to_pylist())
    words = [list(dict.fromkeys(analyse(text)))[:MAX_WORDS] for text in texts]
    return pa.array(words, pa.list_(pa.string()))
