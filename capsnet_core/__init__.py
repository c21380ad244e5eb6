"""Capsules and dynamic routing (Sabour, Frosst and Hinton, 2017)."""

from capsnet_core.layers import DenseCapsules, PrimaryCapsules
from capsnet_core.losses import margin_loss
from capsnet_core.routing import Routed, dynamic_routing, route_by_gram, squash

__all__ = [
    "DenseCapsules",
    "PrimaryCapsules",
    "Routed",
    "dynamic_routing",
    "margin_loss",
    "route_by_gram",
    "squash",
]
