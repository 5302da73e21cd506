"""`ShardedBuffer` on two nodes of one machine, beside one Ray actor that holds a NumPy buffer."""

import os

from .measure import OURS, Row, race
from .workloads import KEYWORDS, VECTOR, NumpyBuffer


def shards():
    """Ray: two nodes on this machine's loopback (µs a call)"""
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    import ray
    from ray.cluster_utils import Cluster
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from shmreplay import ReplayBuffer
    from shmreplay.ray import ShardedBuffer

    node = {"num_cpus": 1, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        other = NodeAffinitySchedulingStrategy(cluster.add_node(**node).node_id, soft=False)
        ray.init(cluster.address, runtime_env={"env_vars": {"PYTHONPATH": os.getcwd()}})
        actor = (
            ray.remote(NumpyBuffer)
            .options(scheduling_strategy=other)
            .remote(VECTOR.fields, VECTOR.capacity)
        )
        ray.get(actor.extend.remote(**VECTOR.rows(VECTOR.capacity // 10)))
        with ShardedBuffer.create(
            VECTOR.fields, VECTOR.capacity // 2, name=f"bench-{os.getpid()}"
        ) as ours:
            for number in range(2):
                VECTOR.fill(ReplayBuffer.attach(f"bench-{os.getpid()}.{number}").extend)
            names = {"ours": ours, "local": ours.local(), "actor": actor, "get": ray.get}
            # The actor's adds are sent a hundred at a time, without waiting for each.
            calls = {
                OURS: f"for _ in range(100): local.add({KEYWORDS})",
                "one actor": f"get([actor.add.remote({KEYWORDS}) for _ in range(100)])",
            }
            times = race(calls, **names, **VECTOR.row())
            yield Row("add", {key: us / 100 for key, us in times.items()}).faster("one actor")
            times = race(
                {OURS: "ours.sample(256)", "one actor": "get(actor.sample.remote(256))"},
                rounds=45,
                **names,
            )
            yield Row("sample(256)", times).faster("one actor")
    finally:
        ray.shutdown()
        cluster.shutdown()
