"""Adds a node with two logical GPUs to a local Ray cluster. Usage: python -m tests.cluster.node GCS_ADDRESS

`ray start` cannot join a cluster that listens only on loopback.
"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    params = RayParams(
        gcs_address=sys.argv[1],
        num_cpus=1,
        num_gpus=2,
        object_store_memory=10**8,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
    )
    Node(params, head=False)
    signal.pause()
