"""A queue's options. Its rows lie as a ring's do, and its order after them."""

from typing import Any, Self

from .. import _core
from .._ring.layout import RingLayout
from .._values.schema import Schema, label


class QueueLayout(RingLayout):
    kind = "SharedQueue"
    core_type = _core.Queue

    def __init__(self, schema: Schema, capacity: int, version: int | None = None) -> None:
        for path, field in schema.fields.items():
            if field.compress:
                raise ValueError(
                    f"{label(path)}: a queue takes no compress=, since it could not evict rows "
                    "that miss their ratio; use store_as, or a smaller capacity"
                )
        super().__init__(schema, capacity, version=version)
        self.body_bytes += _core.order_bytes(self.capacity)

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "fields": self.schema.to_json(), "capacity": self.capacity}

    @classmethod
    def parse(cls, options: dict[str, Any], version: int) -> Self:
        options = dict(options)
        return cls(Schema.from_json(options.pop("fields")), version=version, **options)
