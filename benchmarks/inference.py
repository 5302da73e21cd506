"""Acting through a channel, beside pipes, a policy in each worker, TorchRL and PufferLib."""

import collections
import contextlib
import multiprocessing
import multiprocessing.connection
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.modules.inference_server import InferenceServer, ProcessSlotTransport

from shmreplay import Field, InferenceChannel

from .contention import running
from .measure import OURS, Row
from .rivals import ROOT
from .rivals.acting import CASES, SECONDS, SHAPES, WARM_UP, make_policy, observations

ROUNDS, PIPES, LOCAL = 5, "pipes", "in each worker"
PUFFER = ROOT / "build" / "rivals" / "pufferlib" / "bin" / "python"


def _work(connect, obs, tally):
    ask = connect()
    while not tally[0]:
        ask(obs)
        tally[1] += len(obs)


def _channel(kind, workers, count, policy):
    """Each way gives a function for each worker, which connects it, and one that serves."""
    fields = {"obs": Field(*SHAPES[kind])}, {"action": Field((), "int64")}
    channel = InferenceChannel.create(*fields, workers * count)

    def serve(tally):
        for request in channel.requests(device=policy and "cpu"):
            if not policy:
                request.reply(request.ids)
                continue
            start = time.perf_counter_ns()
            actions = policy(request["obs"])
            tally[1] += time.perf_counter_ns() - start
            request.reply(actions)

    return [lambda: channel.client(count)] * workers, serve


def _pipes(kind, workers, count, policy):
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(workers)), strict=True)
    shape, dtype = SHAPES[kind]

    def ask(end, obs):
        end.send_bytes(obs.reshape(-1))
        return np.frombuffer(end.recv_bytes(), np.int64)

    def serve(tally):
        while ready := multiprocessing.connection.wait(ours):
            obs = np.concatenate([np.frombuffer(end.recv_bytes(), dtype) for end in ready])
            actions = policy(torch.from_numpy(obs.reshape(-1, *shape))).numpy()
            for end, part in zip(ready, actions.reshape(-1, count), strict=True):
                end.send_bytes(part)

    return [lambda end=end: lambda obs: ask(end, obs) for end in theirs], serve


def _local(kind, workers, count, policy):
    return [lambda: lambda obs: policy(torch.from_numpy(obs)).numpy()] * workers, _rest


def _torchrl(kind, workers, count, policy):
    """One request carries all of a worker's environments, which is its quickest way."""
    example = TensorDict(obs=torch.from_numpy(observations(kind, count)))
    answer = TensorDict(action=torch.zeros(count, dtype=torch.long), policy_version=torch.tensor(0))
    context = multiprocessing.get_context("fork")
    transport = ProcessSlotTransport(example, answer, num_slots=workers, ctx=context)

    def act(batch):
        return batch.set("action", policy(batch["obs"].flatten(0, 1)).reshape(-1, count))

    def serve(tally):
        with InferenceServer(act, transport, collect_stats=False):
            _rest(tally)

    clients = [transport.client() for _ in range(workers)]
    return [lambda client=client: lambda _: client(example) for client in clients], serve


def _rest(tally):
    time.sleep(3600)


def _cpu_seconds():
    tasks = (Path(f"/proc/{child.pid}/task") for child in multiprocessing.active_children())
    return sum(int(f.read_text().split()[0]) for t in tasks for f in t.glob("*/schedstat")) / 1e9


def _measure(way, kind, workers, count, policy):
    """Observations a second, cores in use, and the share of the server's time in the policy."""
    connections, serve = way(kind, workers, count, policy)
    jobs = [(_work, connect, observations(kind, count)) for connect in connections]
    with running([(serve,)], patience=0) as (server,), running(jobs, patience=0.1) as tallies:
        time.sleep(WARM_UP)

        def totals():
            return np.array(
                [sum(t[1] for t in tallies), _cpu_seconds(), server[1] / 1e9, time.time()]
            )

        before = totals()
        time.sleep(SECONDS)
        *counts, seconds = totals() - before
    return np.array(counts) / seconds


def _pufferlib(*case):
    command = [PUFFER, "-m", "benchmarks.rivals.with_pufferlib", *map(str, case)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, check=True, timeout=120)
    return float(result.stdout.split()[-1])


def inference():
    """Acting, with a policy on one thread of the CPU (observations a second)"""
    ways = {OURS: _channel, PIPES: _pipes, LOCAL: _local, "TorchRL": _torchrl}
    for kind, workers, count in CASES:
        policy, rounds = make_policy(kind), collections.defaultdict(list)
        for _ in range(ROUNDS):
            for name, way in ways.items():
                rounds[name].append(_measure(way, kind, workers, count, policy))
        found = {name: np.median(each, axis=0) for name, each in rounds.items()}
        rates = {name: rate for name, (rate, *_) in found.items()}
        if PUFFER.exists():
            rates["PufferLib"] = statistics.median(
                _pufferlib(kind, workers, count) for _ in range(3)
            )
        row, ratio = (
            Row(f"{kind} policy, {workers} workers of {count} environments", rates),
            rates[OURS] / rates[PIPES],
        )
        row.note(f"{ratio:.2f} times pipes")
        if workers == 8:
            less = found[LOCAL][1] / rates[LOCAL] / (found[OURS][1] / rates[OURS])
            row.note(f"{less:.2f} times less CPU than {LOCAL}")
        if (kind, workers, count) == CASES[-1]:
            share = found[OURS][2]
            row.note(f"the server is {share:.0%} in the policy")
        yield row


def _idle_share(wait):
    with contextlib.suppress(TimeoutError):
        start = time.process_time()
        wait(3)
    return 100 * (time.process_time() - start) / 3


def channel():
    """A channel with no policy"""
    one, many = (
        statistics.median(_measure(_channel, "Linear", workers, 1, None)[0] for _ in range(3))
        for workers in (1, 64)
    )
    yield Row("One round trip (µs)", {OURS: 1e6 / one})
    row = Row("64 clients (µs for each observation)", {OURS: 1e6 / many})
    yield row.note(f"{many / one:.2f} of one client's rate")
    with InferenceChannel.create({"x": Field()}, {"y": Field()}, 256) as idle:
        for name, wait in (
            ("server", lambda seconds: next(idle.requests(timeout=seconds))),
            ("client", lambda seconds: idle.client()(0, timeout=seconds)),
        ):
            share = _idle_share(wait)
            yield Row(f"An idle {name} (% of a core)", {OURS: share})
