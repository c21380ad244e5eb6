"""Logs and feature files as people save them."""

from mindrec.io.dataset import read_dataset
from mindrec.io.feature_files import read_features
from mindrec.io.interactions import read_interactions

__all__ = ["read_dataset", "read_features", "read_interactions"]
