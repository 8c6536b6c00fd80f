"""The function that each tensor-parallel rank runs. It imports no PEFT, which would slow down the ranks' start."""

import numpy as np

from actors.peft_files import read_adapter_files
from tests.worker.runner_utils import make_block_tables, make_runner_batch


def compute_last_logits(adapter_directories, sequences, slots, runner):
    for slot, directory in enumerate(adapter_directories):
        runner.load_adapter(slot, read_adapter_files(directory))  # the forward pass must wait for it
    block_tables = make_block_tables(len(sequences), max(map(len, sequences)), runner.capacity.block_size)
    batch = make_runner_batch(runner, [(token_ids, 0) for token_ids in sequences], block_tables, [])
    batch.lora_slots = np.array(slots, np.int32)
    runner.forward(batch)
    return runner.get_logits().clone()
