"""For each protocol: what the victim does, what others must manage, and what holds after."""

from functools import partial

from of_buffers import (
    ClearedMeanwhile,
    Episodes,
    Growing,
    Lanes,
    Limiters,
    Removing,
    Rows,
    Selected,
    Stored,
)
from of_exchanges import Channel, PuttingBack, Queue, QueueOfAnyLength, Rollouts, Weights

SCENARIOS = [
    partial(Rows, Rows.add),
    partial(Rows, Rows.add, rows=3, alpha=None),
    partial(Rows, Rows.add, rows=3, cleared=True),
    partial(Rows, Rows.extend),
    partial(Rows, Rows.sample),
    partial(Rows, Rows.update_priorities),
    partial(Rows, Rows.update),
    partial(Rows, Rows.view),
    partial(Rows, Rows.clear, rows=3),
    partial(Rows, Rows.recover),
    partial(ClearedMeanwhile, ClearedMeanwhile.extend),
    partial(Limiters, Limiters.replace),
    partial(Stored, Stored.add),
    partial(Stored, Stored.update, ratio=4),
    partial(Stored, Stored.overflow, ratio=4),
    partial(Stored, Stored.audit),
    partial(PuttingBack, PuttingBack.give_up),
    partial(PuttingBack, PuttingBack.drop_stale_rows),
    partial(Growing, Growing.add),
    partial(Queue, Queue.add, width=9, compress="lz4"),
    partial(Queue, Queue.take, width=9, compress="lz4"),
    partial(QueueOfAnyLength, QueueOfAnyLength.take_by_budget),
    partial(Channel, Channel.ask),
    partial(Channel, Channel.serve),
    partial(Weights, Weights.pull),
    partial(Episodes, Episodes.steps),
    partial(Episodes, Episodes.deferred_steps),
    partial(Lanes, Lanes.play),
    partial(Selected, Selected.change),
    partial(Removing, Removing.remove),
    partial(Removing, Removing.write_on),
    partial(Rows, Rows.spread_view),
    partial(Queue, Queue.add),
    partial(Queue, Queue.extend),
    partial(Queue, Queue.take),
    partial(Queue, Queue.take_beside_rivals),
    partial(Queue, Queue.view),
    partial(Weights, Weights.publish),
    partial(Rollouts, Rollouts.fill),
]
# Even in a quick run: a ring's add, a store's, and a queue's.
RECOVERED_TWICE = [SCENARIOS[0], SCENARIOS[12], SCENARIOS[-7]]
