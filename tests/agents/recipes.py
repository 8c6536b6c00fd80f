"""Runs docs/use/agents.md with the real programs, for `make test-agents`. pytest does not collect this file."""

import json
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.api.fake_server import run_server, write_reasoning_checkpoint
from tests.image_samples import draw_quadrants, save_image
from tests.processing import fake_engine

DOCS_PATH = Path(__file__).parents[2] / "docs" / "use" / "agents.md"
SECTION_PATTERN = re.compile(r"^## ([^\n]+).*?```(\w+)\n(.*?)```", re.MULTILINE | re.DOTALL)
RECIPES = {title: (language, code) for title, language, code in SECTION_PATTERN.findall(DOCS_PATH.read_text())}
INTERPRETERS = {"sh": ["bash", "-ec"], "js": ["node", "--input-type=module", "--eval"], "python": ["python", "-c"]}
API_KEY = "dummy-key"
NOTE = "The launch is on day 4711."
MAX_MODEL_LEN = 32768  # less than what several agents request as `max_tokens`, together with their prompts


class ScriptedEngineClient(fake_engine.FakeEngineClient):
    """Calls a tool until the prompt has its result, and then answers only from the prompt."""

    def __init__(self, model_directory, path, result_text):
        super().__init__(model_directory)
        self._result_text = result_text
        self._arguments_by_tool = {
            "exec_command": {"cmd": f"cat {path.name}"},
            "Read": {"file_path": str(path)},
            "read": {"filePath": str(path)},
            "read_notes": {},
        }

    async def submit_request(self, request, cache_policy):
        self.request = request
        self.set_output("<think>\nLet me see.\n</think>\n\n" + self._choose_output(self.prompt_text))
        return await super().submit_request(request, cache_policy)

    def _choose_output(self, prompt):
        if self._result_text in prompt:
            is_second_turn = "First answer:" in prompt and "Say that again." in prompt
            return f"{'Second' if is_second_turn else 'First'} answer: {self._result_text}"
        if "<tool_response>" in prompt:
            return f"Unexpected result: {prompt.rpartition('<tool_response>')[2].partition('</tool_response>')[0]}"
        for name, arguments in self._arguments_by_tool.items():
            if f'"name": "{name}"' in prompt:
                return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
        return "A title"


@pytest.fixture
def run_recipe(pytestconfig, smollm_directory, shared_data_directory, tmp_path, monkeypatch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "the agents must run in a private network namespace"
    monkeypatch.setattr(fake_engine, "MAX_MODEL_LEN", MAX_MODEL_LEN)
    agents_directory = Path(pytestconfig.getoption("--agents-env")).absolute()
    model_directory, home_directory, project_directory = (tmp_path / name for name in ("model", "home", "project"))
    for directory in (model_directory, home_directory, project_directory):
        directory.mkdir()
    write_reasoning_checkpoint(model_directory, smollm_directory, shared_data_directory)
    (tmp_path / "node_modules").symlink_to(agents_directory / "node_modules")
    subprocess.run(["git", "init", "--quiet"], cwd=project_directory, check=True)
    node_directory = Path(shutil.which("node")).parent
    env = {
        "HOME": str(home_directory),
        "PATH": f"{agents_directory}/bin:{agents_directory}/node_modules/.bin:{node_directory}:/usr/bin:/bin",
        "HEADRACE_API_KEY": API_KEY,
    }

    def run(agent, file_name, contents, result_text):
        path = project_directory / file_name
        path.write_bytes(contents)
        engine_clients = {"my-model": ScriptedEngineClient(model_directory, path, result_text)}
        language, code = RECIPES[agent]
        with run_server({"my-model": model_directory}, engine_clients, api_keys=[API_KEY]) as server:
            result = subprocess.run(
                [*INTERPRETERS[language], code.replace("http://127.0.0.1:8000", server.url)],
                cwd=project_directory,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=240,
            )
        print(result.stdout, result.stderr)
        assert result.returncode == 0
        assert f"First answer: {result_text}" in result.stdout
        assert f"Second answer: {result_text}" in result.stdout

    return run


@pytest.mark.parametrize("agent", RECIPES)
def test_agent_finishes_two_turns_with_tool_call(run_recipe, agent):
    run_recipe(agent, "notes.txt", NOTE.encode(), NOTE)


def test_claude_code_continues_after_reading_image(run_recipe):
    run_recipe("Claude Code", "notes.png", save_image(draw_quadrants()), "this model cannot view")
