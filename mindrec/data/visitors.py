"""Visitors' ids. A visitor is a cookie or a device, and a user is an account.

Inside a model both have a row in the table of users. A visitor's id there is a *token*, made of a
prefix and a hash, so the two sets of ids never meet and no cookie is stored.
"""

import hashlib
import re
import secrets
from typing import Any

import numpy as np

PREFIX = "visitor:"
_DIGEST_BYTES = 8
_TOKEN = re.compile(f"{PREFIX}[0-9a-f]{{{2 * _DIGEST_BYTES}}}")


def token_of(visitor: str) -> str:
    """Returns the token of a visitor's id, which is given as text. A token stays as it is."""
    if is_token(visitor):
        return visitor
    encoded = visitor.encode(errors="surrogatepass")
    return PREFIX + hashlib.blake2b(encoded, digest_size=_DIGEST_BYTES).hexdigest()


def unused_token() -> str:
    """Returns a token that no visitor's id leads to."""
    return PREFIX + secrets.token_hex(_DIGEST_BYTES)


def is_token(value: Any) -> bool:
    return type(value) is str and _TOKEN.fullmatch(value) is not None


def are_tokens(ids: Any) -> np.ndarray:
    """Returns which ids of an array or an index stand for visitors."""
    if ids.dtype.kind in "iu":
        return np.zeros(len(ids), bool)
    return np.fromiter(map(is_token, ids.tolist()), bool, len(ids))
