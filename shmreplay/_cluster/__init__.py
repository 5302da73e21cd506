"""`shmreplay.ray.Collectors`. Ray places the workers, carries the bytes and finds dead nodes.

The supervisor is that of one machine, with a `ClusterCrew`. Each node that has workers has a
**host**, an actor with an ordinary crew. On any node but the owner's, the host also makes the
stand-ins, and a second actor, the **forwarder**, has their outboxes. Each of the two keeps the
stand-ins' memory alive while the other restarts.

A **lane** is one stand-in's traffic: a thread that has its inbox, in a **receiver** on the owner's
node. That is an actor, which spares the learner its GIL. But a queue cannot tell afterwards whether
a dead producer's last row went in, so its receiver is in the owner.
"""
