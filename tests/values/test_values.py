import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import assert_same

from shmreplay import Field, ReplayBuffer
from shmreplay._values.field import DTYPES


def stored(field, value):
    """What `add` stores, which must be what `extend` stores."""
    with ReplayBuffer.create({"x": field}, 2) as buffer:
        buffer.add(value)
        buffer.extend([value])
        assert_same(buffer[0], buffer[1])
        return buffer[0]["x"]


def fits(number, dtype):
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return not math.isfinite(number) or np.isfinite(dtype.type(float(number)))
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return math.isfinite(number) and number == int(number) and low <= number <= high


@pytest.mark.parametrize("target", DTYPES)
def test_every_conversion_is_exact_or_refused(target, closing):
    buffer, dtype = closing(ReplayBuffer.create({"x": Field((), target)}, 1)), np.dtype(target)
    edges = [
        s * 2**p + d for p in (0, 7, 8, 15, 16, 31, 32, 63, 64) for s in (1, -1) for d in (-1, 0)
    ]

    def check(value):
        number = np.asarray(value).item()
        if not fits(number, dtype):
            with pytest.raises(ValueError, match="field 'x'"):
                buffer.add(value)
            return
        buffer.add(value)
        expected = dtype.type(float(number)) if dtype.kind == "f" else int(number)
        np.testing.assert_array_equal(buffer[0]["x"], np.array(expected, dtype))

    for edge in [*edges, *map(float, edges), 65519.9, 65520.0, 3.4028235e38, 3.4028236e38, 2**70]:
        check(edge)

    @settings(max_examples=150)
    @given(st.sampled_from(DTYPES).flatmap(lambda d: hnp.arrays(d, ())))
    def any_number(array):
        check(array)
        check(array[()])

    any_number()


def test_float16_agrees_with_numpy_on_every_value_and_every_tie():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert_same(stored(Field(halves.shape, "float64"), halves), halves.astype(np.float64))
    ordered = np.sort(halves[np.isfinite(halves)]).astype(np.float64)
    ties = (ordered[1:] + ordered[:-1]) / 2
    near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert_same(stored(Field(near.shape, "float16"), near), near.astype(np.float16))


@pytest.mark.parametrize("value", [0.5, 300, -1, math.nan, math.inf, [0.5], torch.tensor(300)])
def test_a_lossy_value_is_refused(value):
    with pytest.raises(ValueError, match="field 'x'"):
        stored(Field((), "uint8"), value)


def test_large_integers_are_stored_exactly():
    assert stored(Field((), "int64"), 2**53 + 1) == 2**53 + 1
    assert stored(Field((2,), "int64"), [2**53 + 1, 0.0]).tolist() == [2**53 + 1, 0]
    assert stored(Field((2,), "uint64"), [2**64 - 1, 1]).tolist() == [2**64 - 1, 1]
    with pytest.raises(ValueError, match="field 'x'"):
        stored(Field((2,), "int64"), [2**63, 1])


GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
SPELLINGS = {
    "list": GRID.tolist(),
    "tuple of arrays": tuple(GRID),
    "float64": GRID.astype(np.float64),
    "longdouble": GRID.astype(np.longdouble),
    "fortran": np.asfortranarray(GRID),
    "reversed": GRID[::-1].copy()[::-1],
    "big-endian": GRID.astype(">f4"),
    "unaligned": np.frombuffer(b"-" + GRID.tobytes(), np.float32, offset=1).reshape(2, 3),
    "tensor": torch.tensor(GRID),
    "tensor with grad": torch.tensor(GRID, requires_grad=True) * 1,
    "transposed tensor": torch.tensor(GRID.T.copy()).T,
    "tensor with offset": torch.arange(-3.0, 6)[3:].view(2, 3),
    "lazily negated tensor": torch._neg_view(torch.tensor(-GRID)),
    "parameter": torch.nn.Parameter(torch.tensor(GRID)),
    "int tensor": torch.tensor(GRID).int(),
    "bfloat16": torch.tensor(GRID).bfloat16(),
    "list of tensors": list(torch.tensor(GRID, requires_grad=True)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_of_an_array_stores_the_same(spelling):
    assert_same(stored(Field((2, 3)), SPELLINGS[spelling]), GRID)


def test_a_scalar_and_shape_one_stand_for_each_other():
    with ReplayBuffer.create({"a": Field(), "b": Field((1,))}, 8) as buffer:
        buffer.add(np.ones(1), 2.0)
        buffer.extend(np.ones((2, 1)), np.full(2, 2))
        assert_same(buffer[:], {"a": np.ones(3), "b": np.full((3, 1), 2)})


GOOD = {"obs": np.ones(4), "inner": {"n": 1}}
FAILED_ADDS = [
    ({**GOOD, "obs": np.ones(5)}, ValueError, r"field 'obs': expected shape \(4,\), got \(5,\)"),
    ({**GOOD, "obs": np.ones(1)}, ValueError, r"got \(1,\)"),
    ({**GOOD, "obs": 1.0}, ValueError, r"got \(\)"),
    ({**GOOD, "obs": np.ones((32, 4))}, ValueError, r"use extend\(\)"),
    ({**GOOD, "obs": [1, 2, [3], 4]}, ValueError, "regular array"),
    ({**GOOD, "obs": "1234"}, TypeError, "real numbers"),
    ({**GOOD, "obs": None}, TypeError, "real numbers"),
    ({**GOOD, "obs": np.ones(4, complex)}, TypeError, "real numbers"),
    ({**GOOD, "obs": torch.ones(4).to_sparse()}, TypeError, "field 'obs'"),
    ({**GOOD, "obs": torch.ones(4, device="meta")}, TypeError, "field 'obs'"),
    ({**GOOD, "obs": np.full(4, 1e39)}, ValueError, "float32 cannot hold"),
    ({"obs": np.ones(4)}, TypeError, "field 'inner' is missing"),
    ({**GOOD, "obz": 1}, TypeError, "unknown field 'obz'; did you mean 'obs'"),
    ({**GOOD, "inner": {"n": 1, "m": 2}}, TypeError, "unknown field 'inner.m'"),
    ({**GOOD, "inner": 1}, TypeError, "expected a dict"),
    ({**GOOD, "inner": {"n": 0.5}}, ValueError, "field 'inner.n'"),
    ({**GOOD, "priority": -1.0}, ValueError, "priority"),
    ({**GOOD, "priority": [1, 2]}, ValueError, "priority"),
    ({**GOOD, "timeout": -1}, ValueError, "timeout"),
]


@pytest.mark.parametrize(("row", "error", "message"), FAILED_ADDS)
def test_a_failed_add_changes_nothing(row, error, message):
    fields = {"obs": Field((4,)), "inner": {"n": Field((), "int8")}}
    with ReplayBuffer.create(fields, 1, alpha=1) as buffer:
        buffer.add(np.zeros(4), {"n": 7})
        before, stats = buffer[:], buffer.stats()
        with pytest.raises(error, match=message):
            buffer.add(**row)
        assert_same(buffer[:], before)
        assert buffer.stats() == stats
        assert buffer.add(**GOOD) == 1


def test_a_failed_extend_stores_no_row_at_all():
    with ReplayBuffer.create({"a": Field(), "b": Field((), "uint8")}, 10_000) as buffer:
        with pytest.raises(ValueError, match=r"cannot hold 256 \(at \[4999\]\)"):
            buffer.extend(np.ones(5000), np.append(np.ones(4999, int), 256))
        with pytest.raises(ValueError, match="field 'b': expected 3 rows"):
            buffer.extend(np.ones(3), np.ones(2))
        with pytest.raises(ValueError, match=r"use add\(\)"):
            buffer.extend(1, 1)
        with pytest.raises(TypeError, match="both by position and by name"):
            buffer.extend([1], [1], a=[1])
        with pytest.raises(TypeError, match="expected 2 values, got 3"):
            buffer.add(1, 2, 3)
        assert len(buffer.extend([], [])) == len(buffer) == 0


def test_an_input_array_may_be_reused():
    obs = np.zeros(3, np.float32)
    with ReplayBuffer.create({"obs": Field((3,))}, 8) as buffer:
        for i in range(5):
            obs[:] = i
            buffer.add(obs)
        assert buffer[:]["obs"][:, 0].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("width", [*range(1, 35), 63, 64, 65, 255, 256, 257, 5000])
def test_fields_of_any_width_keep_their_bytes(width):
    rows = {
        name: np.random.default_rng(i).integers(0, 256, (5, width), np.uint8)
        for i, name in enumerate("ab")
    }
    with ReplayBuffer.create({name: Field((width,), "uint8") for name in rows}, 5) as buffer:
        buffer.extend(**rows)
        assert_same(buffer[:], rows)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
def test_values_of_every_width_arrive_whole_in_either_memory_order(dtype):
    widths, rng = [*range(1, 41), 64, 100, 257, 1025, 4097], np.random.default_rng(0)
    rows = {str(n): rng.integers(256, size=(70, n)).astype(dtype) for n in widths}
    with ReplayBuffer.create({key: Field.like(a[0]) for key, a in rows.items()}, 70) as buffer:
        for order in "CF":
            buffer.extend(**{key: np.asarray(array, order=order) for key, array in rows.items()})
            batch = buffer[:]
            assert all((batch[key] == array).all() for key, array in rows.items())
