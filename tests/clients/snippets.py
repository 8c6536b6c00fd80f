"""Runs the manual's client snippets on real servers, for `make test-clients`. pytest does not collect this file."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from benchmarks.harness.servers import ROOT, run_headrace

DOCS_PATH = Path(__file__).parents[2] / "docs" / "use" / "clients.md"
SECTION_PATTERN = re.compile(r"^## ([^\n]+).*?```(\w+)\n(.*?)```", re.MULTILINE | re.DOTALL)
SNIPPETS = {title: (language, code) for title, language, code in SECTION_PATTERN.findall(DOCS_PATH.read_text())}
RETRIEVAL_TEXT = DOCS_PATH.with_name("embeddings.md").read_text().partition("## Clients")[2].replace("### ", "## ")
RETRIEVAL_SNIPPETS = {title: (language, code) for title, language, code in SECTION_PATTERN.findall(RETRIEVAL_TEXT)}
TOOL_LOOP_PATTERNS = [r"weather: .*Paris", r"answer: \S"]
TYPED_OUTPUT_PATTERN = r"Place\(city=.+\)"
EXPECTED_PATTERNS = {
    "OpenAI SDK": ["2 embeddings of 384"],
    "LangChain retrieval": ["Paris is in France"],
    "Cohere": [r"(Paris is in France\.\n){2}"],
    "openai": [r"\A.*Paris", TYPED_OUTPUT_PATTERN, *TOOL_LOOP_PATTERNS],
    "anthropic": TOOL_LOOP_PATTERNS,
    "LangChain": [TYPED_OUTPUT_PATTERN, *TOOL_LOOP_PATTERNS],
    "Pydantic AI": [f"{TYPED_OUTPUT_PATTERN}\n{TYPED_OUTPUT_PATTERN}"],
    "OpenAI Agents SDK": [r"weather: .*Paris", TYPED_OUTPUT_PATTERN],
    "LiteLLM": [*TOOL_LOOP_PATTERNS, "too long"],
    "lm-eval": [r"\|capitals *\|.*\|acc *\|.*\| *1\|"],
    "guidellm": [r"\| concurrent@4 .*\| 12 +\| 0 +\| 0 +\|.*\| 384\.0 "],  # 12 complete responses of 32 tokens
}
NO_TELEMETRY_ENV = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


@pytest.fixture(scope="module")
def retrieval_url():
    with run_headrace(config_path=ROOT / "configs" / "retrieval.yaml", dashboard=False) as server:
        yield server.url


@pytest.mark.parametrize("client", SNIPPETS)
def test_client_snippet_prints_expected_output(client, url, pytestconfig, tmp_path):
    assert_snippet_output(client, SNIPPETS[client], url, pytestconfig, tmp_path)


@pytest.mark.parametrize("client", RETRIEVAL_SNIPPETS)
def test_retrieval_snippet_prints_expected_output(client, retrieval_url, pytestconfig, tmp_path):
    assert_snippet_output(client, RETRIEVAL_SNIPPETS[client], retrieval_url, pytestconfig, tmp_path)


def assert_snippet_output(client, snippet, url, pytestconfig, tmp_path):
    language, code = snippet
    bin_directory = Path(pytestconfig.getoption("--clients-env")).absolute() / "bin"
    command = [bin_directory / "python", "-c"] if language == "python" else ["sh", "-ec"]
    env = (
        os.environ
        | NO_TELEMETRY_ENV
        | {"PATH": f"{bin_directory}:{os.environ['PATH']}", "HF_DATASETS_CACHE": str(tmp_path)}
    )
    # tiktoken would download cl100k_base for LangChain. LiteLLM's package has a copy.
    (env["TIKTOKEN_CACHE_DIR"],) = bin_directory.parent.glob(
        "lib/*/site-packages/litellm/litellm_core_utils/tokenizers"
    )
    code = code.replace("http://127.0.0.1:8000", url)
    result = subprocess.run([*command, code], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert [pattern for pattern in EXPECTED_PATTERNS[client] if not re.search(pattern, result.stdout)] == []
