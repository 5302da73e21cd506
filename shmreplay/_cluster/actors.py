"""Starting this package's actors, and hearing from them without waiting."""

import functools
import hashlib
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .. import _core


def actor_on(node: str, kind: type, *arguments: object, **options: int) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    actor: Any = ray.remote(kind)
    return actor.options(num_cpus=0, scheduling_strategy=strategy, **options).remote(*arguments)


def future_of(call: Any) -> Future[Any]:
    """A `ray.get` or `ray.wait` that times out gives up fetching a large result, and the next one
    starts again. On a slow link it would never arrive."""
    future: Future[Any] = call.future()
    return future


@functools.cache
def fingerprint() -> str:
    """Of the library's code. Two installations with one version number may differ."""
    digest = hashlib.sha256(str(_core.LAYOUT_VERSION).encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]
