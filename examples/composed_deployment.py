"""A deployment that classifies a support ticket, and then streams a reply. It calls the application `headrace`.

serve run examples.composed_deployment:app --name support --route-prefix /support
curl localhost:8000/support --data "I was charged twice."
"""

from collections.abc import AsyncIterator

from ray import serve
from starlette.requests import Request
from starlette.responses import StreamingResponse

TOPICS = ["billing", "shipping", "other"]


@serve.deployment(ray_actor_options={"num_cpus": 0})
class SupportAgent:
    async def __call__(self, request: Request) -> StreamingResponse:
        ticket = (await request.body()).decode()
        response = await serve.get_app_handle("headrace").chat.remote(
            {
                "messages": [{"role": "user", "content": f"Is this about {' or '.join(TOPICS)}?\n\n{ticket}"}],
                "structured_outputs": {"choice": TOPICS},
                "temperature": 0,
            }
        )
        topic = response["choices"][0]["message"]["content"]
        return StreamingResponse(self.stream_reply(topic, ticket), headers={"x-topic": topic}, media_type="text/plain")

    async def stream_reply(self, topic: str, ticket: str) -> AsyncIterator[str]:
        messages = [
            {"role": "system", "content": f"You answer customers' questions about {topic}."},
            {"role": "user", "content": ticket},
        ]
        handle = serve.get_app_handle("headrace").options(stream=True)
        async for chunk in handle.chat.remote({"messages": messages, "max_tokens": 40, "stream": True}):
            yield chunk["choices"][0]["delta"].get("content") or ""


app = SupportAgent.bind()
