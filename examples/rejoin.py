"""A learner is killed and restarted twice, while its collectors carry on and lose nothing."""

import itertools
import multiprocessing
import os
import time

from shmreplay import Collectors, Field, ReplayBuffer


def collect(worker, name):
    with ReplayBuffer.attach(name, timeout=60) as buffer:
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
    with Collectors(collect, 2, args=(name,)) as collectors:
        for _ in range(3):
            receiver, sender = multiprocessing.Pipe()
            learner = multiprocessing.Process(target=learn, args=(name, sender), daemon=True)
            learner.start()
            receiver.poll(60)
            time.sleep(0.1)
            learner.kill()
            learner.join()
        with ReplayBuffer.attach(name) as buffer:
            collectors.stop()
            buffer.check()
            print(f"{len(buffer)} rows stored, of {buffer.collected} added")
            buffer.unlink()  # or the rows would wait for a fourth learner


if __name__ == "__main__":
    main()
