"""Stand-ins for a buffer on other nodes, and both ends of their traffic. It knows nothing of Ray.

Workers write to a **stand-in**, a small ring in their node's memory. Its **outbox** packs the rows,
in the order of their ids, into **parcels**. Beside the buffer, an **inbox** stores those. The inbox
always asks and the outbox answers, and any question may be lost or repeated. Each has **news**: how
far the inbox has come, which lets the stand-in reuse those slots, and the buffer's state.

What is no row travels as a **note**, in a second ring: a priority, a discard, a writer's end. Each
names the stand-in's cursor, and takes effect once the rows before that are stored.

An outbox keeps its place in the stand-in, and an inbox in a **ledger**: either may be killed.
"""
