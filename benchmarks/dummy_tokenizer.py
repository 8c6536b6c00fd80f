"""Writes a dummy tokenizer for a model that has only a config.json, so that it can be served with dummy weights.

The tokenizer is trained on the benchmark prompts. Every remaining token id decodes to a synthetic word, so
detokenization costs as much as it does for a real model.
"""

import argparse
import json
from itertools import islice
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer

from actors.checkpoint import read_json
from serve_app.bench.workloads import Workload

NUM_TRAINING_PROMPTS = 200


def write_tokenizer(model_directory: Path, output_directory: Path) -> None:
    config = read_json(model_directory, "config.json")
    vocab_size = (config.get("text_config") or config)["vocab_size"]
    bodies = islice(Workload(api="completions").iter_request_bodies(""), NUM_TRAINING_PROMPTS)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([body["prompt"] for body in bodies], vocab_size, show_progress=False)
    document = json.loads(tokenizer.to_str())
    vocabulary = document["model"]["vocab"]
    # Byte-level BPE writes a space as Ġ.
    vocabulary |= {f"Ġw{token_id}": token_id for token_id in range(len(vocabulary), vocab_size)}
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "tokenizer.json").write_text(json.dumps(document))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory", type=Path, help="the directory that contains config.json")
    parser.add_argument("output_directory", type=Path, help="the directory to write tokenizer.json to")
    options = parser.parse_args()
    write_tokenizer(options.model_directory, options.output_directory)


if __name__ == "__main__":
    main()
