"""Logs and feature files as people save them."""

from mindrec.data.reading.feature_files import read_features
from mindrec.data.reading.interactions import read_interactions

__all__ = ["read_features", "read_interactions"]
