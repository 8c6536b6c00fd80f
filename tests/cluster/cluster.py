"""Test-only operations on a running server: replacing its application, adding nodes and sending requests."""

import contextlib
import json
import sys
import threading

import httpx
import openai
import psutil

from benchmarks.harness.cluster import APPLICATIONS_PATH, Cluster
from benchmarks.harness.polling import DEFAULT_TIMEOUT_S, wait_until
from benchmarks.harness.servers import DEFAULT_CONFIG_PATH, read_config
from serve_app.client import SSEDecoder

# Without a shared SSL context, httpx loads the CA certificates for every request.
HTTPX_OPTIONS = {"timeout": DEFAULT_TIMEOUT_S, "verify": httpx.create_ssl_context()}
BYPASS_CACHE_HEADERS = {"cache-control": "no-store"}


class ClusterFixture(Cluster):
    @property
    def api_key(self):
        return self.api_keys[0]

    def deploy(self, app_args, import_path="serve_app:build_app", wait=True):
        """Replace the deployed application, unless it already has `app_args`."""
        if app_args != self.app_args:
            self.delete_application()
            self.update_application(app_args, import_path=import_path)
            if wait:
                self.wait_until_deployed()

    def deploy_default_config(self):
        self.deploy(read_config(DEFAULT_CONFIG_PATH)["applications"][0]["args"])

    def delete_application(self):
        self.request_dashboard(APPLICATIONS_PATH, "PUT", json={"applications": []})
        self.application = self.application | {"args": {}}
        wait_until(lambda: not self.get_status())

    def list_rank_processes(self):
        return self.server.find_processes_by_title("RankWorker")

    def create_openai_client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.api_key, max_retries=0, timeout=DEFAULT_TIMEOUT_S)

    def post(self, body, api_key=None, path="/v1/completions", url=None):
        headers = {"authorization": f"Bearer {api_key or self.api_key}"}
        return httpx.post((url or self.url) + path, json=body, headers=headers, **HTTPX_OPTIONS)

    @contextlib.contextmanager
    def add_node(self):
        """Run another Ray node on this machine, and yield its root process."""
        command = [sys.executable, "-m", "tests.cluster.node", self.server.get_gcs_address()]
        node = psutil.Popen(command, env=self.server.get_raylet().environ())
        try:
            yield node
        finally:
            kill_node(node)


def kill_node(node):
    """Send SIGKILL to every process of a node from `add_node`, which simulates a power failure."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [node, *node.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    node.wait()


class CompletionStream(threading.Thread):
    """A streaming completion request that a background thread sends and reads."""

    def __init__(self, cluster, api_key=None, use_cache=False, url=None, **body_fields):
        super().__init__(daemon=True)
        self.texts = {}  # by choice index
        self.finish_reasons = {}  # by choice index
        self.error = None
        self.response = None
        self._url = f"{url or cluster.url}/v1/completions"
        self._headers = {"x-api-key": api_key or cluster.api_key}
        if not use_cache:
            self._headers |= BYPASS_CACHE_HEADERS
        self._body = {"model": "tiny", "prompt": "Once", "stream": True, "ignore_eos": True, "temperature": 0}
        self._body |= body_fields
        self._decoder = SSEDecoder()
        self._should_disconnect = False
        self.start()

    def run(self):
        with httpx.stream("POST", self._url, json=self._body, headers=self._headers, **HTTPX_OPTIONS) as response:
            self.response = response
            if response.is_error:
                self.error = json.loads(response.read())["error"]
                return
            for chunk in response.iter_bytes():
                if self._should_disconnect:
                    return
                for event in self._decoder.feed(chunk):
                    self._process_event(event)

    def disconnect(self):
        self._should_disconnect = True
        self.join()

    def wait_for_result(self):
        """Assert that the stream ends with `[DONE]` and no error, and return (texts, finish_reasons)."""
        self.join(DEFAULT_TIMEOUT_S)
        assert self.error is None
        assert self._decoder.is_done
        return self.texts, self.finish_reasons

    def _process_event(self, event):
        self.error = event.get("error")
        for choice in event.get("choices", ()):
            index = choice["index"]
            self.texts[index] = self.texts.get(index, "") + choice["text"]
            if choice["finish_reason"]:
                self.finish_reasons[index] = choice["finish_reason"]
