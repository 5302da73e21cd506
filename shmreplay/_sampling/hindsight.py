"""`Hindsight`: relabelling a step's goal with one that its episode went on to achieve."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from .. import _core
from .._arguments import brief, real


def parse_future(future: Any) -> tuple[int, float]:
    """The core's kind of future, and its decay."""
    if isinstance(future, str):
        kinds = {"uniform": _core.UNIFORM, "final": _core.FINAL}
        if future not in kinds:
            raise ValueError(
                f"future: expected 'uniform', 'final' or a number, got {brief(future)}"
            )
        return kinds[future], 0.0
    if not 0 < (decay := real("future", future, 0, 1)) < 1:
        raise ValueError(f"future: expected a number between 0 and 1, got {future}")
    return _core.GEOMETRIC, decay


@dataclass(frozen=True)
class Hindsight:
    """Hindsight experience replay, for `TrajectoryBuffer.sample(hindsight=...)`.

    Each row is relabelled with probability `share`: the entry `desired` of its `obs` and `next_obs`
    becomes the entry `achieved` of a later observation, chosen as `future` says. Its reward becomes
    `compute_reward(next_obs[achieved], goal, infos)`, which is called once for all those rows, on
    NumPy arrays and a list with a dict of each step's extras.

    `terminated` is called in the same way, and gives a relabelled step its flag and its discount.
    "stored" keeps those as they are, which is right if endings do not depend on the goal. Without
    it, a buffer that has terminal steps is refused.
    """

    compute_reward: Callable[[Any, Any, Any], Any]
    _: KW_ONLY
    terminated: Callable[[Any, Any, Any], Any] | Literal["stored"] | None = None
    share: float = 0.8
    future: str | float = "uniform"
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"

    def __post_init__(self) -> None:
        if not callable(self.compute_reward):
            raise TypeError(
                f"compute_reward: expected a function, got {brief(self.compute_reward)}"
            )
        if not (callable(self.terminated) or self.terminated in (None, "stored")):
            raise TypeError(
                f"terminated: expected a function or 'stored', got {brief(self.terminated)}"
            )
        for name in ("achieved", "desired"):
            if not isinstance(key := getattr(self, name), str):
                raise TypeError(f"{name}: expected a key of the observation, got {brief(key)}")
        parse_future(self.future)
        vars(self).update(share=real("share", self.share, 0, 1))
