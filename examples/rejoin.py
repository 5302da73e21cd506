"""A learner is killed and restarted twice, while its collectors carry on and lose nothing."""

import contextlib
import itertools
import multiprocessing
import os
import time

from shmreplay import ClosedError, Field, ReplayBuffer


def collect(name):
    with contextlib.suppress(ClosedError), ReplayBuffer.attach(name, timeout=60) as buffer:
        for step in itertools.count():
            buffer.add(step=step)
            time.sleep(0.001)


def learn(name, started):
    # The first learner creates the buffer. Later ones find it, kept alive by the collectors.
    buffer = ReplayBuffer.create(
        {"step": Field((), "int64")}, 10**5, name=name, alpha=0.6, exist_ok=True
    )
    print(f"learner {os.getpid()} starts with {len(buffer)} rows", flush=True)
    buffer.wait_for(len(buffer) + 100, timeout=60)
    started.send(True)
    while True:
        batch = buffer.sample(64)
        buffer.update_priorities(batch.ids, batch["step"] % 10)


def main():
    name = f"rejoin-{os.getpid()}"
    collectors = [
        multiprocessing.Process(target=collect, args=(name,), daemon=True) for _ in range(2)
    ]
    for collector in collectors:
        collector.start()
    for _ in range(3):
        receiver, sender = multiprocessing.Pipe()
        learner = multiprocessing.Process(target=learn, args=(name, sender), daemon=True)
        learner.start()
        receiver.poll(60)
        time.sleep(0.1)
        learner.kill()
        learner.join()
    with ReplayBuffer.attach(name) as buffer:
        buffer.shutdown()
        for collector in collectors:
            collector.join(60)
        buffer.check()
        print(f"{len(buffer)} rows stored, of {buffer.stats()['added']} added")


if __name__ == "__main__":
    main()
