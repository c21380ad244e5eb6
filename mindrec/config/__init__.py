"""What a user may set, and how the rest follows from the data."""

from mindrec.config.defaults import LogShape, resolve
from mindrec.config.resolved import Architecture, Schedule, Settings
from mindrec.config.settings import PRESETS, Config

__all__ = ["PRESETS", "Architecture", "Config", "LogShape", "Schedule", "Settings", "resolve"]
