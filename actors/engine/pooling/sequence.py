"""One input of an embedder or a classifier, and a step that computes some of them."""

from typing import NamedTuple

from actors.engine.sequence import Sequence
from actors.protocol.pooling import EncoderBatch
from actors.protocol.request import EngineRequest, PoolingParams
from actors.protocol.runner import ForwardBatch


class PoolingSequence(Sequence):
    def __init__(self, request_id: int, request: EngineRequest, index: int, max_model_len: int) -> None:
        super().__init__(request_id, request, index, max_model_len)
        self.pooling_params = request.sequences[index].pooling_params or PoolingParams()


class PoolingStep(NamedTuple):
    batch: EncoderBatch | ForwardBatch
    sequences: list[Sequence]  # those whose vectors this step computes; the scheduler has released them
