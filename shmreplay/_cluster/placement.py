"""`Placement`: a reservation for each worker, which Ray puts on a node that has room."""

import itertools
import os
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_ASKED_A_LOOK = 64
_NO_ROOM = "NO_RESOURCES", "INFEASIBLE"


@dataclass
class Spot:
    group: Any
    node: str = ""
    environment: tuple[tuple[str, str], ...] = ()  # which names its GPUs
    lacks_room: bool = False
    devices: Any = None  # a call that gives that environment


def living_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def require_a_node_with(resources: dict[str, float]) -> None:
    totals = [node["Resources"] for node in living_nodes().values()]
    if not any(all(has.get(name, 0) >= n for name, n in resources.items()) for has in totals):
        most = {name: max((has.get(name, 0) for has in totals), default=0) for name in resources}
        raise ValueError(
            f"resources: no node has {resources} for a worker; the most that any has is {most}"
        )


class Placement:
    def __init__(self, resources: dict[str, float]) -> None:
        self._resources = resources
        self.spots: dict[int, Spot] = {}  # by a worker's index
        self.unplaced: dict[int, Spot] = {}

    def reserve(self, index: int) -> None:
        if index not in self.spots:
            self.spots[index] = self.unplaced[index] = Spot(placement_group([self._resources]))

    def release(self, index: int) -> None:
        self.unplaced.pop(index, None)
        if spot := self.spots.pop(index, None):
            remove_placement_group(spot.group)

    def release_all(self) -> None:
        for index in list(self.spots):
            self.release(index)

    def is_settled(self) -> bool:
        return all(spot.lacks_room for spot in self.unplaced.values())

    def look(self) -> None:
        """Each question is a call to Ray's head node, so the unplaced take turns."""
        for index, spot in list(itertools.islice(self.unplaced.items(), _ASKED_A_LOOK)):
            del self.unplaced[index]
            if not self._is_placed(spot):
                self.unplaced[index] = spot

    def _is_placed(self, spot: Spot) -> bool:
        table = placement_group_table(spot.group)
        if table["state"] != "CREATED":
            spot.lacks_room |= table["stats"]["scheduling_state"] in _NO_ROOM
            return False
        spot.lacks_room = False
        if gpus := self._resources.get("GPU"):
            spot.devices = spot.devices or _ask_for_devices(spot.group, gpus)
            if not ray.wait([spot.devices], timeout=0)[0]:
                return False
            call, spot.devices = spot.devices, None
            try:
                spot.environment = ray.get(call)
            except RayError:  # its node has died
                return False
        spot.node = table["bundles_to_node_id"][0]
        return True


def _ask_for_devices(group: Any, gpus: float) -> Any:
    """Only a task in the group is told which they are."""

    def devices() -> tuple[tuple[str, str], ...]:
        named = (each for each in os.environ.items() if each[0].endswith("_VISIBLE_DEVICES"))
        return tuple(named)

    strategy = PlacementGroupSchedulingStrategy(group)
    task: Any = ray.remote(devices)
    return task.options(num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy).remote()
