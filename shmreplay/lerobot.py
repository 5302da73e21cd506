"""Writing LeRobot's datasets, which `load` reads. Needs the `lerobot` extra, and not LeRobot."""

from ._lerobot.saving import save

__all__ = ["save"]
