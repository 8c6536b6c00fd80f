"""Answer the `question` column of a Parquet data set with the application `headrace`, which must be running.

python examples/ray_data_parquet.py INPUT OUTPUT_DIRECTORY
"""

import sys

import ray
from ray.data.llm import ServeDeploymentProcessorConfig, build_processor


def build_request(row: dict) -> dict:
    request = {"messages": [{"role": "user", "content": row["question"]}], "temperature": 0, "max_tokens": 40}
    return {"method": "chat", "request_kwargs": request}


def read_response(row: dict) -> dict:
    return {"question": row["question"], "answer": row["choices"][0]["message"]["content"]}


input_path, output_directory = sys.argv[1:]
ray.init(address="auto")
config = ServeDeploymentProcessorConfig(app_name="headrace", deployment_name="Ingress", batch_size=64, concurrency=1)
# The model does the work. With Ray Data's default of one CPU per worker, the job would stall on two cores.
resources = {"num_cpus": 0.1}
processor = build_processor(
    config, build_request, read_response, preprocess_map_kwargs=resources, postprocess_map_kwargs=resources
)
processor.get_stage_by_name("ServeDeploymentStage").map_batches_kwargs.update(resources)
dataset = ray.data.read_parquet(input_path, **resources)
processor(dataset).write_parquet(output_directory, ray_remote_args=resources)
