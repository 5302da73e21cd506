"""Values that earlier releases pickled name the module that their class was in at the time.

Those are these, and `_values.batch`, `_values.field`, `_ring.limiter` and `_mixture`.
"""

import sys

from ._loading import playback
from ._reading.windows import hindsight
from ._ring import limiter
from ._values import batch, field

MOVED = {
    "_batch": batch,
    "_field": field,
    "_limiter": limiter,
    "_sampling.hindsight": hindsight,
    "_storage.playback": playback,
}
sys.modules.update({f"shmreplay.{old}": module for old, module in MOVED.items()})
