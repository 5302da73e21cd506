"""Foreign, cut and corrupted segments get an error, and never a crash."""

import contextlib
import copy
import dataclasses
import json
import os
import random
import warnings

import numpy as np
import pytest
from support import finish, numbers, path_of, slow

from shmreplay import (
    Field,
    FormatError,
    InferenceChannel,
    InvariantError,
    RateLimiter,
    ReplayBuffer,
    RolloutBuffer,
    SharedWeights,
    ShmReplayError,
    TrajectoryBuffer,
    _core,
)
from shmreplay._shm.header import read_header


def rows():
    fields = {"a": Field((3,), "float32", store_as="float16"), "b": {"c": (Field((), "int8"),)}}
    buffer = ReplayBuffer.create(fields, 40, alpha=0.6, limiter=RateLimiter(1, 1, 1e9))
    buffer.extend(np.ones((50, 3)), {"c": (np.ones(50),)})
    return buffer


def compressed():
    fields = {
        "a": Field(3, compress="lz4", ratio=1),
        "b": {"c": (Field((), "int8", compress="lz4"),)},
    }
    buffer = ReplayBuffer.create(fields, 40, alpha=0.6)
    buffer.extend(np.ones((50, 3)), {"c": (np.ones(50),)})
    return buffer


def episodes():
    buffer = TrajectoryBuffer.create(Field((2,)), Field(), 40, frame_stack=2, alpha=0.6)
    for _ in range(6):
        buffer.add_episode(np.ones((7, 2)), np.ones(6), np.ones(6), terminated=False)
    return buffer


MAKERS = [
    rows,
    episodes,
    lambda: RolloutBuffer.create(Field(), Field(), 2, 2),
    lambda: SharedWeights.create({"w": np.ones(3)}),
    lambda: InferenceChannel.create({"x": Field(3)}, {"y": Field()}, 4),
]


@pytest.fixture
def planted(name):
    """Writes bytes under a new name, and returns the name."""

    def plant(data):
        path_of(name).unlink(missing_ok=True)
        path_of(name).write_bytes(data)
        return name

    yield plant
    path_of(name).unlink(missing_ok=True)


def image(make):
    with make() as handle:
        return type(handle), path_of(handle.name).read_bytes(), handle._segment.header


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"somebody else's data", "not a shmreplay segment"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:5000], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:8] + b"\x63" + data[9:], "layout version 99"),
        (lambda data: data.replace(b'"capacity":40', b'"capacity":41'), "damaged"),
    ],
)
def test_a_bad_segment_is_refused_by_name_and_left_alone(change, message, planted):
    name = planted(data := change(image(rows)[1]))
    with pytest.raises(FormatError, match=f"{name}.*{message}"):
        ReplayBuffer.attach(name)
    with pytest.raises(FileExistsError, match=message):
        numbers(4, name=name)
    assert path_of(name).read_bytes() == data


@pytest.mark.parametrize("make", MAKERS)
def test_any_changed_bit_of_the_header_is_noticed(make, planted):
    (kind, data, header), rng = image(make), random.Random(0)
    for at in [
        *range(52),
        *rng.sample(range(_core.SEATS_END, _core.SEATS_END + len(header.text)), 40),
    ]:
        changed = bytearray(data)
        changed[at] ^= 1 << rng.randrange(8)
        with pytest.raises((FormatError, FileNotFoundError)):
            kind.attach(planted(changed))


ODD = [
    None,
    True,
    -1,
    0,
    1,
    2**31,
    2**64,
    10**400,
    0.5,
    float("nan"),
    float("inf"),
    "",
    "bool",
    "lz4",
    [],
    {},
    [[]],
    [2**40] * 16,
    {"dict": []},
]


def mutate(node, rng):
    keys = (
        list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    )
    if not keys or rng.random() < 0.1:
        return copy.deepcopy(rng.choice(ODD))
    key, choice = rng.choice(keys), rng.random()
    if choice < 0.1:
        del node[key]
    else:
        node[key] = mutate(node[key], rng)
    return node


@pytest.mark.parametrize("make", MAKERS)
def test_a_fuzzed_description_with_a_good_checksum_never_crashes_attach(make, planted):
    (kind, data, header), rng, refused = image(make), random.Random(0), 0
    texts = [json.dumps(mutate(json.loads(header.text), rng)).encode() for _ in range(400)]
    for text in [*texts, b"[" * 3000, b"\xff", b""]:
        name, forged = planted(data), dataclasses.replace(header, text=text)
        with open(path_of(name), "r+b") as file:
            forged.write(file.fileno())
            forged.mark_ready(file.fileno())
        try:
            kind.attach(name).close()
        except FormatError:
            refused += 1
    assert refused > 300


def use(buffer):
    calls = [
        buffer.check,
        buffer.stats,
        lambda: buffer.sample(8, timeout=0),
        lambda: buffer.sample(8, newest=9, timeout=0),
        lambda: buffer.sample(30, replace=False, timeout=0),
    ]
    calls += [
        lambda: buffer.update_priorities(range(50), 1),
        lambda: buffer.get(range(50), partial=True),
    ]
    if isinstance(buffer, ReplayBuffer):
        calls += [
            lambda: buffer.add([1, 2, 3], {"c": (1,)}, timeout=0),
            lambda: buffer.update([30, 40], a=np.zeros((2, 3)), timeout=0),
            lambda: buffer[:],
            lambda: buffer.view(4, timeout=0).__enter__(),
        ]
    else:
        calls += [
            lambda: buffer.sample_sequences(4, 3, burn_in=2),
            lambda: buffer.sample_sequences(20, 2, stride=5),
            lambda: buffer.sample_pairs(4, 0, 9),
            lambda: buffer.sample_sequences(4, 9, burn_in=3, same_episode=False),
            lambda: buffer.sample(8, future=0.9),
            lambda: buffer.sample(8, future="uniform"),
            lambda: buffer.update(range(50), reward=np.ones(50), timeout=0),
            lambda: list(buffer.episodes()),
        ]
        calls += [lambda: buffer.add_episode(np.ones((2, 2)), [1], [1], terminated=True, timeout=0)]
    for call in [*calls, buffer.clear, buffer.close]:
        with contextlib.suppress(ShmReplayError, TimeoutError, ValueError, IndexError):
            call()


@pytest.mark.parametrize("rounds", [40, slow(250)])
@pytest.mark.parametrize("make", [rows, compressed, episodes])
def test_scribbles_on_seats_links_stamps_and_tree_never_crash_or_hang(
    make, rounds, planted, start, monkeypatch
):
    monkeypatch.setattr("shmreplay._shm.waiting._PATIENCE", 0)
    (kind, data, header), rng = image(make), random.Random(0)
    body = np.frombuffer(data, np.uint64)[header.body_at // 8 :]
    in_use = np.convolve(body != 0, np.ones(200), "same") > 0  # most of a store is zeros
    places = [*range(16, 64), *(header.body_at // 8 + np.flatnonzero(in_use)).tolist()]
    hot = [16, *range(32, 48), *(header.body_at // 8 + word for word in (0, 16, 18, 32, 33))]

    def scribble():
        np.seterr(all="ignore")
        warnings.simplefilter("ignore")
        for _ in range(rounds):
            words = np.frombuffer(data, np.uint64).copy()
            for at in rng.sample(places, rng.choice([1, 20, 200])) + rng.sample(hot, 2):
                words[at] = rng.choice(
                    [rng.getrandbits(64), rng.getrandbits(6), 2**64 - 1, 2**63, 2**63 - 1]
                )
            with contextlib.suppress(FormatError):
                use(kind.attach(planted(words.tobytes())))

    finish(start(scribble))


@pytest.mark.parametrize(
    ("where", "invariant"),
    [
        (lambda layout, body: body + layout.rows_at + 8, "slot that its id names"),
        (lambda layout, body: _core.SEATS_END - 1024 * 128 + 24, "length"),
        (lambda layout, body: body + 384, "sum of its children"),
    ],
)
def test_check_names_the_broken_invariant(where, invariant):
    with rows() as buffer, open(path_of(buffer.name), "r+b") as file:
        buffer.check()
        body_at = read_header(file.fileno(), "").body_at
        os.pwrite(file.fileno(), b"\x07", where(buffer._layout, body_at))
        with pytest.raises(InvariantError, match=invariant):
            buffer.check()


def test_a_scribbled_channel_gives_errors_or_nonsense_but_no_crash():
    rng = np.random.default_rng(0)
    for _ in range(100):
        with InferenceChannel.create({"x": Field(3)}, {"y": Field()}, 4, servers=3) as channel:
            client, requests = channel.client(2), channel.requests(wait=0, timeout=0)
            client.submit(np.ones((2, 3)))
            body = channel._segment.body()
            body[rng.integers(len(body), size=200)] = rng.integers(256, size=200)
            with contextlib.suppress(TimeoutError):
                (request := next(requests)).reply(np.ones(request.size))
            with contextlib.suppress(TimeoutError):
                assert client.result(0)["y"].shape == (2,)
            assert 0 <= channel.stats()["waiting"] <= 4
