# The public names. `__init__.py` reads this file, and imports each name when it is first used.

from .layers import DenseCapsules, PrimaryCapsules
from .losses import margin_loss
from .routing import Routed, dynamic_routing, route_by_gram, squash

__all__ = [
    "DenseCapsules",
    "PrimaryCapsules",
    "Routed",
    "dynamic_routing",
    "margin_loss",
    "route_by_gram",
    "squash",
]
