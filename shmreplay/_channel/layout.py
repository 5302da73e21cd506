"""A channel's options, and where each field's array lies."""

import math
from typing import Any

from .. import _core
from .._arguments import integer
from .._shm.header import MAX_BODY_BYTES, round_up
from .._values.schema import Schema, label

MAX_LANES = 2**16


class ChannelLayout:
    kind = "InferenceChannel"

    def __init__(self, inputs: Schema, outputs: Schema, lanes: int, servers: int) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.lanes = integer("lanes", lanes, 1, MAX_LANES)
        self.servers = integer("servers", servers, 1, _core.MAX_DESKS)
        self.body_bytes = _core.channel_bytes(self.lanes, self.servers)
        self._columns = (
            self._place(inputs, self.lanes),
            self._place(outputs, self.lanes * self.servers),
        )
        if self.body_bytes > MAX_BODY_BYTES:
            raise ValueError(f"lanes: {self.lanes:,} of these fields are too many")

    def _place(self, schema: Schema, rows: int) -> tuple[Any, ...]:
        columns = []
        for path, field in schema.fields.items():
            if field.is_variable or field.compress or field.store_as is not None:
                raise ValueError(
                    f"{label(path)}: a lane holds plain numbers of a fixed shape, so pad it, and "
                    f"drop store_as and compress; got {field}"
                )
            offset = round_up(self.body_bytes, 64)
            self.body_bytes = offset + rows * math.prod(field.shape) * field.dtype.itemsize
            columns.append((offset, field.dtype, field.shape, 1))
        return tuple(columns)

    def describe(self) -> dict[str, Any]:
        fields = {"inputs": self.inputs.to_json(), "outputs": self.outputs.to_json()}
        return {"kind": self.kind, **fields, "lanes": self.lanes, "servers": self.servers}

    @classmethod
    def parse(cls, options: dict[str, Any], version: int) -> "ChannelLayout":
        schemas: Any = {key: Schema.from_json(options[key]) for key in ("inputs", "outputs")}
        return cls(**options | schemas)

    def core(
        self, mapping: _core.Mapping, lock_fd: int, probe_fd: int, body_at: int
    ) -> _core.Channel:
        inputs, outputs = (
            _core.Form(schema.names, tuple(schema.structure.values()), columns)
            for schema, columns in zip((self.inputs, self.outputs), self._columns, strict=True)
        )
        sizes = body_at, self.lanes, self.servers
        return _core.Channel(mapping, lock_fd, probe_fd, *sizes, inputs, outputs)
