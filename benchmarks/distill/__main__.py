"""Distills an EAGLE-3 drafter for a small Llama-style model on the CPU, from the model's own replies."""

import argparse
import math
import os
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.distill.dataset import Dataset, generate_dataset
from benchmarks.distill.eagle3 import Eagle3Drafter
from benchmarks.distill.embedding import build_embedding
from benchmarks.distill.training import calibrate_logit_scale, find_chain_starts, select_draft_vocabulary, train_drafter
from serve_app.bench.report import log_progress, parse_positive_int

GENERATION_FRACTION = 0.62  # of the time; it leaves enough for two or three epochs
HELD_OUT_FRACTION = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="receives a checkpoint in the speculators layout")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the target")
    parser.add_argument("--minutes", type=parse_positive_int, default=29, help="for generation and training together")
    parser.add_argument("--threads", type=parse_positive_int, default=os.cpu_count())
    parser.add_argument("--dataset", type=Path, help="the training set is read from this file, or else saved to it")
    options = parser.parse_args()
    start_time = time.monotonic()
    duration_s = 60 * options.minutes
    torch.manual_seed(0)
    target: Any = AutoModelForCausalLM.from_pretrained(options.model)
    num_layers = target.config.num_hidden_layers
    # Later boundaries than EAGLE-3's defaults, from which a drafter with little training has less to compute.
    boundaries = [num_layers // 3, 2 * num_layers // 3, num_layers - 1]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if options.dataset and options.dataset.exists():
        dataset = Dataset(*torch.load(options.dataset))
    else:
        deadline = start_time + GENERATION_FRACTION * duration_s
        dataset = generate_dataset(options.model, tokenizer, boundaries, deadline, options.threads)
        if options.dataset:
            torch.save(tuple(dataset), options.dataset)

    torch.set_num_threads(options.threads)  # the engine has set it to 1
    embedding = build_embedding(target, tokenizer)
    target_head = target.get_output_embeddings().weight.detach().float()
    draft_token_ids = select_draft_vocabulary(dataset, len(embedding))
    drafter = Eagle3Drafter(target.config, boundaries, embedding, target_head, draft_token_ids)
    starts = find_chain_starts(dataset, draft_token_ids)
    num_held_out = math.ceil(HELD_OUT_FRACTION * len(starts))
    train_drafter(drafter, dataset, starts[num_held_out:], start_time + duration_s, options.threads)
    calibrate_logit_scale(drafter, dataset, starts[:num_held_out])
    drafter.save_checkpoint(options.output_directory, options.model)
    log_progress(f"saved {options.output_directory} after {(time.monotonic() - start_time) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
