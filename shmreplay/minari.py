"""Minari's datasets, in and out, through its own library. Needs the `minari` extra."""

from ._minari.loading import load
from ._minari.saving import save

__all__ = ["load", "save"]
