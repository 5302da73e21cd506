"""What can be learned about a segment without taking a seat or keeping it alive."""

import contextlib
import dataclasses
import os
from typing import Any

from .. import _core
from .._channel.layout import ChannelLayout
from .._errors import FormatError
from .._ring.layout import RingLayout
from .._ring.limiter import current
from .._rollout.lanes import Lanes
from .._rollout.layout import RolloutLayout
from .._shm.names import Name, Place, all_names, is_in_use, opened
from .._shm.seats import read_seats
from .._shm.segment import EVERY_KIND, Alias, Segment, look_at
from .._shm.slots import glance_at_version
from .._values.schema import Schema, field_to_json
from .._weights.layout import WeightsLayout


def report(name: Name) -> dict[str, Any]:
    """Raises `FormatError` for what cannot be read, and `OSError` for what is not there."""
    with look_at(name, EVERY_KIND) as segment:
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
    persist = segment.attachment.place.persists(segment.header)
    in_use = is_in_use(segment.attachment.fd)
    return {
        "state": "in use" if in_use else "persistent" if persist else "abandoned",
        "persist": persist,
    }


def _describe_file(alias: Segment, path: str) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError), look_at(Place(path), EVERY_KIND) as segment:
        if segment is not None:
            return {**_describe(segment), **_lifetime(alias), "path": path}
    return {"kind": None, **_lifetime(alias), "path": path}


def _fields(schema: Schema, *start: str) -> list[dict[str, Any]]:
    return [
        {"name": ".".join(map(str, (*start, *path))), **field_to_json(field)}
        for path, field in schema.fields.items()
    ]


def _describe(segment: Segment) -> dict[str, Any]:
    layout, core = segment.blueprint, segment.core
    options = layout.describe()
    if "limiter" in options and isinstance(core, _core.Ring):
        options["limiter"] = (limiter := current(core)) and dataclasses.asdict(limiter)
    facts = {"kind": options.pop("kind"), **_lifetime(segment), "shut_down": core.is_shut_down()}
    if isinstance(layout, WeightsLayout):
        fields = [
            {"name": "/".join(key), "shape": list(shape), "dtype": dtype}
            for key, (shape, dtype) in layout.specs.items()
        ]
        options = {}
        facts["version"] = glance_at_version(segment)
    elif isinstance(layout, ChannelLayout):
        assert isinstance(core, _core.Channel)
        fields = _fields(layout.inputs, "inputs") + _fields(layout.outputs, "outputs")
        options = {"servers": layout.servers}
        facts |= {"size": core.glance(), "capacity": layout.lanes}
    else:
        assert isinstance(layout, RingLayout | RolloutLayout)
        del options["fields"]
        fields = _fields(layout.schema)
        size = core.glance() if isinstance(core, _core.Ring) else Lanes(segment).valid_steps()
        facts |= {"size": size, "capacity": layout.capacity}
    seats = [{"seat": number, **seat._asdict()} for number, seat in enumerate(read_seats(core))]
    attached = [seat for seat in seats if seat.pop("alive")]
    return {**facts, **segment.totals(), "options": options, "fields": fields, "attached": attached}
