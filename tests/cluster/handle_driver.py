"""A Ray driver that calls the application's handle, and prints what it observes. Takes the GCS address and the URL."""

import json
import re
import sys

import httpx
import ray
from ray import serve

from benchmarks.harness.polling import wait_until
from headrace import APIError

LONG_REQUEST = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True}


def read_metric(name):
    text = httpx.get(f"{url}/metrics", trust_env=False).text
    return sum(map(float, re.findall(rf"^{name}{{.*}} (\S+)$", text, re.MULTILINE)))


def check_cancellation(response):
    wait_until(lambda: read_metric("vllm:num_requests_running") == 1)
    num_tokens = read_metric("vllm:generation_tokens_total")
    response.cancel()
    wait_until(lambda: read_metric("vllm:num_requests_running") == 0)
    return read_metric("vllm:generation_tokens_total") - num_tokens < LONG_REQUEST["max_tokens"] / 4


def describe_error():
    try:
        handle.completions.remote({"model": "absent", "prompt": "Once"}).result()
    except APIError as error:
        return {"is_value_error": isinstance(error, ValueError), "status": error.status, "code": error.code}


gcs_address, url = sys.argv[1:]
ray.init(gcs_address, log_to_driver=False)
handle = serve.get_app_handle("headrace")
stream = handle.options(stream=True).completions.remote(LONG_REQUEST | {"stream": True})
next(stream)
stops_after_cancel = {
    "streaming": check_cancellation(stream),
    "unary": check_cancellation(handle.completions.remote(LONG_REQUEST)),
}
print(json.dumps({"error": describe_error(), "stops_after_cancel": stops_after_cancel}))
