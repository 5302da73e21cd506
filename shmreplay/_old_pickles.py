"""Keeps old pickles loading: they name each class by the module that it was in at the time."""

import sys

from ._ring import limiter
from ._shm import handle
from ._values import batch, field

MOVED = {"_batch": batch, "_field": field, "_handle": handle, "_limiter": limiter}
sys.modules.update({f"shmreplay.{old}": module for old, module in MOVED.items()})
