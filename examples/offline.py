"""Generate text without a server: python examples/offline.py"""

from pydantic import BaseModel, Field

from headrace import LLM, SamplingParams, StructuredOutputsParams


class Capital(BaseModel):
    country: str = Field(max_length=20)
    city: str = Field(max_length=20)


llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct")

prompts = ["Hello, my name is", "The future of AI is"]
for output in llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95, seed=1)):
    print(f"{output.prompt!r} -> {output.outputs[0].text!r}")

messages = [{"role": "user", "content": "What is the capital of France?"}]
params = SamplingParams(temperature=0, max_tokens=100, structured_outputs=StructuredOutputsParams(json=Capital))
(output,) = llm.chat(messages, params)
print(Capital.model_validate_json(output.outputs[0].text))
