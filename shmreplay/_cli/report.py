"""What can be learned about a segment without taking a seat or keeping it alive."""

import contextlib
import os
from typing import Any

from .. import _core
from .._errors import FormatError
from .._queue.layout import QueueLayout
from .._ring.layout import RingLayout
from .._ring.steps import RING_PARSERS
from .._rollout.lanes import Lanes
from .._rollout.layout import RolloutLayout
from .._shm.names import Name, Place, all_names, is_in_use, opened
from .._shm.seats import read_seats, totals
from .._shm.segment import ALIAS, Alias, Parser, Segment, look_at
from .._values.schema import field_to_json
from .._weights.layout import WeightsLayout

_PARSERS: dict[str, Parser] = {
    **RING_PARSERS,
    QueueLayout.kind: QueueLayout.parse,
    "RolloutBuffer": RolloutLayout.parse,
    "SharedWeights": WeightsLayout.parse,
}


def report(name: Name) -> dict[str, Any]:
    """Raises `FormatError` for what cannot be read, and `OSError` for what is not there."""
    with look_at(name, {**_PARSERS, ALIAS: Alias.parse}) as segment:
        if segment is not None and isinstance(segment.blueprint, Alias):
            return {"name": name.name, **_describe_file(segment, segment.blueprint.path)}
        if segment is not None:
            return {"name": name.name, **_describe(segment)}
    with opened(name) as fd:
        state = "being created" if is_in_use(fd) else "abandoned"
        return {"name": name.name, "kind": None, "state": state, "nbytes": os.fstat(fd).st_size}


def all_reports() -> list[dict[str, Any]]:
    reports = []
    for name in all_names():
        try:
            reports.append(report(name))
        except FileNotFoundError:
            continue  # it went while we looked
        except (FormatError, OSError) as error:
            reports.append(
                {"name": name.name, "kind": None, "state": "unreadable", "error": str(error)}
            )
    return reports


def _lifetime(segment: Segment) -> dict[str, Any]:
    persist, in_use = segment.header.persist, is_in_use(segment.attachment.fd)
    return {
        "state": "in use" if in_use else "persistent" if persist else "abandoned",
        "persist": persist,
    }


def _describe_file(alias: Segment, path: str) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError), look_at(Place(path), _PARSERS) as segment:
        if segment is not None:
            return {**_describe(segment), **_lifetime(alias), "path": path}
    return {"kind": None, **_lifetime(alias), "path": path}


def _describe(segment: Segment) -> dict[str, Any]:
    layout, core = segment.blueprint, segment.core
    options = layout.describe()
    facts = {"kind": options.pop("kind"), **_lifetime(segment), "shut_down": core.is_shut_down()}
    if isinstance(layout, WeightsLayout):
        fields = [
            {"name": "/".join(key), "shape": list(shape), "dtype": dtype}
            for key, (shape, dtype) in layout.specs.items()
        ]
        options = {}
    else:
        assert isinstance(layout, RingLayout | RolloutLayout)
        del options["fields"]
        fields = [
            {"name": ".".join(map(str, path)), **field_to_json(field)}
            for path, field in layout.schema.fields.items()
        ]
        size = core.glance() if isinstance(core, _core.Ring) else Lanes(segment).valid_steps()
        facts |= {"size": size, "capacity": layout.capacity}
    seats = [{"seat": number, **seat._asdict()} for number, seat in enumerate(read_seats(core))]
    attached = [seat for seat in seats if seat.pop("alive")]
    return {**facts, **totals(segment), "options": options, "fields": fields, "attached": attached}
