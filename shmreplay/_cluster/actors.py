"""Starting this package's actors, and hearing from them without waiting."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .. import _core


def actor_on(node: str, kind: type, *arguments: object, **options: int) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    actor: Any = ray.remote(kind)
    return actor.options(num_cpus=0, scheduling_strategy=strategy, **options).remote(*arguments)


def is_ready(call: Any) -> bool:
    return bool(ray.wait([call], timeout=0)[0])


@functools.cache
def fingerprint() -> str:
    """Of the library's code. Two installations with one version number may differ."""
    digest = hashlib.sha256(str(_core.LAYOUT_VERSION).encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]
