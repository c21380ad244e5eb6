"""Warnings that point at the user's own line."""

import inspect
import warnings

from mindrec.errors import MindrecWarning


def warn(message: str) -> None:
    """Attribute a `MindrecWarning` to the code that called into mindrec, however deep this call lies."""
    frame, level = inspect.currentframe(), 1
    # torch's decorators and contextlib stand between some of mindrec's own frames.
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] in ("mindrec", "torch", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, MindrecWarning, stacklevel=level)
