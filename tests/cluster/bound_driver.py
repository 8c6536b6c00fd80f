"""Binds Headrace into another deployment, on a Ray with none of config.yaml's variables. Takes a model's directory."""

import sys

import ray
from ray import serve

from headrace import build_app

REQUEST = {"prompt": "Once", "max_tokens": 5, "ignore_eos": True, "temperature": 0}


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Agent:
    def __init__(self, handle):
        self._handle = handle

    async def compare_texts(self):
        chunks = self._handle.options(stream=True).completions.remote(REQUEST | {"stream": True})
        streamed_text = "".join([chunk["choices"][0]["text"] async for chunk in chunks])
        response = await self._handle.completions.remote(REQUEST)
        return response["usage"]["completion_tokens"], response["choices"][0]["text"] == streamed_text


ray.init("local", include_dashboard=False, log_to_driver=False)
serve.start(proxy_location="Disabled")
model = {"model": sys.argv[1], "device": "cpu", "kv_cache_memory_bytes": 2**24}
agent = serve.run(Agent.bind(build_app({"models": [model]})), route_prefix=None)
print(agent.compare_texts.remote().result())
