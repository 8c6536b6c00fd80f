"""A draft model on a real deployment, across a killed rank.

tests/worker/spec_decode compares each drafter's output with plain decoding, also with tensor parallelism.
"""

import pytest

from benchmarks.harness.polling import wait_until
from tests.cluster.cluster import CompletionStream
from tests.worker.drafters.checkpoints import save_exact_pair

pytestmark = pytest.mark.slow


def test_stream_with_drafter_is_unchanged_by_failover(cluster, smollm_directory, tiny_model_settings, tmp_path):
    pair = save_exact_pair(
        tmp_path, "eagle3", 0.02, tokenizer=smollm_directory, vocab_size=49152, max_position_embeddings=4096
    )
    settings = {"model": str(pair.target_directory), "speculative_config": pair.build_speculative_config()}
    cluster.deploy({"models": [tiny_model_settings | settings]})
    request = {"max_tokens": 1500, "temperature": 1, "seed": 3}
    expected = CompletionStream(cluster, **request).wait_for_result()
    wait_until(lambda: cluster.get_metrics()["vllm:spec_decode_num_accepted_tokens_total"] > 0)

    [rank_process] = cluster.list_rank_processes()
    stream = CompletionStream(cluster, **request)
    wait_until(lambda: stream.texts)
    rank_process.kill()
    assert not stream.finish_reasons
    assert stream.wait_for_result() == expected
