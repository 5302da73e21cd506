"""Flashbax's prioritized buffer, jitted, with its state donated. It is private to a process."""

import functools

import flashbax
import jax

from .serving import ADD, ALPHA, BATCH, BETA, CAPACITY, ERRORS, EXTEND, LEARN, serve, vector_rows

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)
buffer = flashbax.make_prioritised_item_buffer(
    CAPACITY, BATCH, BATCH, add_batches=True, priority_exponent=ALPHA, device="cpu"
)
donating = functools.partial(jax.jit, donate_argnums=0)


@donating
def update_then_sample(state, key, indices, errors):
    """In one call, and in this order, since in the other XLA copies the tree."""
    state, (key, drawing) = buffer.set_priorities(state, indices, errors), jax.random.split(key)
    batch = buffer.sample(state, drawing)
    return state, key, batch, (batch.probabilities.min() / batch.probabilities) ** BETA


class Flashbax:
    def __init__(self):
        self._add, self._key = donating(buffer.add), jax.random.key(0)
        self._errors = jax.numpy.asarray(ERRORS, "float32")
        self.state = buffer.init({k: jax.numpy.asarray(a[0]) for k, a in vector_rows(1).items()})
        thousand = vector_rows(1000)
        while not self.state.is_full:
            self.add(thousand)
        self._batch = buffer.sample(self.state, self._key)

    def add(self, rows):
        self.state = self._add(self.state, rows)

    def learn(self):
        self.state, self._key, self._batch, _ = update_then_sample(
            self.state, self._key, self._batch.indices, self._errors
        )


rival, one, many = Flashbax(), vector_rows(1), vector_rows(64)
serve(
    "flashbax",
    {ADD: lambda: rival.add(one), EXTEND: lambda: rival.add(many), LEARN: rival.learn},
    settle=lambda: jax.block_until_ready(rival.state),
)
