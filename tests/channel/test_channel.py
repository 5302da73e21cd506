import json
import os
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import PATIENCE, ROOT, assert_same, blocked, dead, die, eventually, finish, python

from shmreplay import Batch, ClosedError, CollectorError, Collectors, Field, InferenceChannel

X, Y = {"x": Field((), "int64")}, {"y": Field((), "int64")}


@pytest.fixture
def channel():
    with InferenceChannel.create(X, Y, 8) as channel:
        yield channel


def answer(request):
    request.reply(y=-request["x"])
    return request["x"].tolist()


def serve(channel, **options):
    for request in channel.requests(**options):
        answer(request)


def test_nested_values_go_there_and_back_with_and_without_an_axis():
    inputs = {"obs": spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(9)), "h": Field(3)}
    with InferenceChannel.create(inputs, {"out": (Field((), "int64"), Field(3))}, 4) as channel:
        one, three = channel.client(), pickle.loads(pickle.dumps(channel)).client(3)
        one.submit({"a": [0.5, 1], "b": 1}, h=torch.ones(3))
        three.submit(obs={"a": np.zeros((3, 2)), "b": range(2, 5)}, h=np.zeros((3, 3)))
        request = next(channel.requests(device="cpu"))
        assert isinstance(request, Batch) and request.ids.tolist() == [*one.lanes, *three.lanes]
        assert request["obs"]["a"].dtype == torch.float32 and type(request.to(None)) is Batch
        request.reply((request["obs"]["b"] * 2, request["h"].requires_grad_() + 1))
        assert_same(result := one.result(0), {"out": (2, [2, 2, 2])})
        assert_same(three.result(0), {"out": ([4, 6, 8], np.ones((3, 3)))})
        assert type(result["out"][0]) is np.int64
        stats = channel.stats()
        assert [stats[key] for key in ("added", "sampled", "free_lanes", "waiting")] == [4, 4, 0, 0]


def test_a_request_comes_when_it_is_full_or_all_wait_and_otherwise_after_its_wait(channel):
    clients = [channel.client(2) for _ in range(3)]
    with channel.requests(4, wait=PATIENCE) as requests:
        clients[0].submit([0, 1])
        waiting = blocked(next, requests)
        clients[1].submit([2, 3])
        assert answer(waiting.result(5)) == [0, 1, 2, 3]
        clients[2].submit([4, 5])
        waiting = blocked(next, requests)
        clients[0].close(), clients[1].close()
        assert answer(waiting.result(5)) == [4, 5]
    clients = channel.client(), channel.client()
    begun = time.monotonic()
    clients[0].submit(6)
    assert answer(next(channel.requests(wait=0.2))) == [6] and time.monotonic() > begun + 0.2
    clients[1].submit(7)
    assert answer(next(channel.requests(wait=PATIENCE, timeout=0))) == [7]


def test_a_dead_client_is_not_waited_for(channel, start):
    dead(start(lambda: (channel.client(), die())))
    (client := channel.client()).submit(1)
    assert answer(next(channel.requests(wait=1000))) == [1]
    assert client.result(0)["y"] == -1


def test_no_client_is_passed_over(channel):
    clients, requests, served = [channel.client() for _ in range(8)], channel.requests(3), []
    for i, client in enumerate(clients):
        client.submit(i)
    for _ in range(8):
        for i in answer(next(requests)):
            served.append(-clients[i].result(0)["y"])
            clients[i].submit(i)
    assert served == [*range(8)] * 3


def test_a_successor_never_sees_a_dead_clients_answer(channel, start):
    dead(start(lambda: ((client := channel.client(8)), client.submit(range(8)), die())))
    request = next(requests := channel.requests())
    with channel.client(8) as successor:
        successor.submit(range(10, 18))
        other = next(channel.requests())
        answer(request)
        with pytest.raises(TimeoutError, match="a server's answer"):
            successor.result(0.01)
        answer(other)
        assert successor.result(0)["y"].tolist() == [-x for x in range(10, 18)]
    requests.close()


def test_a_call_that_timed_out_or_was_cancelled_gets_no_later_ones_answer(channel):
    client, requests = channel.client(), channel.requests()
    with pytest.raises(TimeoutError):
        client(1, timeout=0)
    late = next(requests)
    client.submit(2)
    answer(late)
    late = next(requests)
    client.cancel()
    waiting = blocked(client, 3)
    assert answer(late) == [2] and answer(next(requests)) == [3]
    assert waiting.result(PATIENCE)["y"] == -3


def test_what_is_left_unanswered_goes_to_the_next(channel, start):
    (client := channel.client(2)).submit([1, 2])
    dead(start(lambda: (requests := channel.requests(), next(requests), die())))
    first = next(requests := channel.requests(timeout=0.5))
    assert next(requests)["x"].tolist() == first["x"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="before the next is taken"):
        answer(first)
    for request in channel.requests(timeout=PATIENCE):  # once `requests` has been too slow
        assert request.size == 2
        break
    assert answer(next(channel.requests(timeout=0.2))) == answer(request) == [1, 2]
    assert client.result(0)["y"].tolist() == [-1, -2] and channel.stats()["sampled"] == 2


def test_mistakes_get_a_clear_error_and_the_channel_goes_on(channel):
    client, one = channel.client(3), channel.client()
    for call, message in (
        (client.result, "needs a submit"),
        (lambda: client.submit([1, 2]), "'x': expected 3 rows, one for each lane"),
        (lambda: client.submit(z=[1, 2, 3]), "unknown field 'z'"),
        (lambda: one.submit([1, 2]), "use client\\(n\\)"),
        (lambda: channel.client(5), "asked for 5, and 4 of 8 are free"),
        (lambda: channel.client(0), "lanes"),
        (lambda: channel.requests(wait=-1), "wait"),
        (lambda: [channel.requests() for _ in range(9)], "has its 8 servers"),
        (lambda: InferenceChannel.create({"x": Field((None,))}, Y, 2), "'x': .* fixed shape"),
        (lambda: InferenceChannel.create(X, Y, 2**17), "lanes"),
        (lambda: pickle.dumps(client), "stays in its process"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    client.submit([1, 2, 3])
    for call in client.submit, client:
        with pytest.raises(ValueError, match="still open"):
            call([4, 5, 6])
    request = next(channel.requests())
    for reply in {"y": [1, 2]}, {"y": np.ones((3, 2))}, {"y": [0.5] * 3}, {"x": [1] * 3}, {}:
        with pytest.raises((ValueError, TypeError), match="'[xy]'"):
            request.reply(**reply)
    answer(request)
    with pytest.raises(ValueError, match="answered once"):
        request.reply(y=[0, 0, 0])
    assert client.result(0)["y"].tolist() == [-1, -2, -3] and len(channel.client(4).lanes) == 4


def test_a_client_belongs_to_its_process_and_frees_its_lanes(channel, start):
    def use():
        with pytest.raises(ClosedError, match="the process that made it"):
            client(range(8))
        client.close()

    client = channel.client(8)
    finish(start(use))
    assert channel.stats()["free_lanes"] == 0
    client = None
    with InferenceChannel.attach(channel.name) as other:
        kept = other.client(8)
    with pytest.raises(ClosedError):
        kept(range(8))
    assert channel.stats()["free_lanes"] == 8


def test_a_shutdown_or_a_close_ends_every_wait(channel):
    with InferenceChannel.create(X, Y, 1) as idle:
        waiting = [blocked(channel.client(), 1), blocked(serve, idle)]
        channel.shutdown()
    assert all(isinstance(each.exception(PATIENCE), ClosedError) for each in waiting)
    with pytest.raises(ClosedError):
        serve(channel)


def test_a_server_learns_that_its_collectors_have_failed(channel):
    def fail(worker, channel):
        channel.client()(1)
        raise RuntimeError("no")

    with pytest.raises(CollectorError), Collectors(fail, 1, args=(channel,), restarts=0):
        serve(channel, timeout=PATIENCE)


def test_many_clients_and_servers_in_processes_and_threads(start):
    def ask(first):
        client = channel.client(2)
        for x in range(first, first + 400, 2):
            assert client([x, x + 1], timeout=PATIENCE)["y"].tolist() == [-x, -x - 1]

    def serve_until_shutdown():
        with pytest.raises(ClosedError):
            serve(channel, max_size=5)

    with InferenceChannel.create(X, Y, 24) as channel:
        server, clients = start(serve_until_shutdown), [start(ask, 1000 * i) for i in range(11)]
        (thread := threading.Thread(target=serve_until_shutdown, daemon=True)).start()
        ask(-1000)
        finish(*clients)
        eventually(lambda: channel.stats()["sampled"] == channel.stats()["added"] == 4800)
        channel.shutdown()
        finish(server)
        thread.join(PATIENCE)


def test_the_command_shows_a_channel(channel):
    (client := channel.client(2)).submit([1, 2])
    code = "import sys; from shmreplay._cli import main; main(sys.argv[1:])"
    facts = json.loads(python(code, "info", channel.name, "--json").stdout)
    assert (facts["kind"], facts["size"], facts["capacity"]) == ("InferenceChannel", 2, 8)
    assert "outputs.y" in python(code, "info", channel.name).stdout
    client.close()


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_cartpole_is_solved_while_the_server_and_the_clients_are_killed():
    command = [sys.executable, Path(__file__).with_name("cartpole.py")]
    subprocess.run(
        command, env={**os.environ, "PYTHONPATH": ROOT / "examples"}, check=True, timeout=390
    )
