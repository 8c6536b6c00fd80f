import pytest

from actors.common.placement import select_placement_strategy
from actors.settings import ModelSettings

HEAD_NODE = {"memory": 1}
GPU_NODE = {"CPU": 8, "GPU": 4}


@pytest.mark.parametrize(
    ("settings", "nodes", "expected"),
    [
        ({"tensor_parallel_size": 4}, [HEAD_NODE, {"CPU": 8, "GPU": 1}, GPU_NODE], "STRICT_PACK"),
        ({"tensor_parallel_size": 8}, [HEAD_NODE, GPU_NODE, GPU_NODE], "PACK"),
        ({"tensor_parallel_size": 8, "gpus_per_rank": 0.5}, [GPU_NODE], "STRICT_PACK"),
        ({"tensor_parallel_size": 8}, [HEAD_NODE], "STRICT_PACK"),
        ({"tensor_parallel_size": 16}, [HEAD_NODE], "PACK"),
        ({"tensor_parallel_size": 2, "placement_group_strategy": "PACK"}, [GPU_NODE], "PACK"),
        ({"tensor_parallel_size": 2, "device": "cpu"}, [{"CPU": 1}], "STRICT_PACK"),
        ({"tensor_parallel_size": 2, "device": "cpu", "cpus_per_rank": 1}, [{"CPU": 1}, {"CPU": 1}], "PACK"),
    ],
)
def test_replica_spans_nodes_only_if_no_node_can_hold_it(settings, nodes, expected):
    assert select_placement_strategy(ModelSettings(**{"model": "m", "device": "cuda", **settings}), nodes) == expected
