from tests.api.fuzz import run_fuzzer
from tests.api.tool_samples import TOOL_CALL_OUTPUT


def test_fuzzed_bodies_cause_no_server_error_and_do_not_affect_canary(
    reasoning_server, reasoning_engine, shared_data_directory
):
    reasoning_engine.set_output(TOOL_CALL_OUTPUT)
    reasoning_engine.tokens_per_output = 50
    statuses = run_fuzzer(reasoning_server.url, shared_data_directory / "specs/openai-openapi.json", 800)
    assert min(statuses[200], statuses[400]) > 200
    assert all(output_stream.closed.is_set() for output_stream in reasoning_engine.output_streams)
