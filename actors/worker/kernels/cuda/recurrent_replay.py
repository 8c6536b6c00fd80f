"""Replays accepted draft tokens into the states of all recurrent layers, with one kernel.

The forward pass saves each state before the draft, and records the draft tokens' inputs. The replay calls the decode
kernel's own code on those, so it repeats the arithmetic of plain decoding.
"""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from actors.worker.kernels.cuda.gated_delta_rule import (
    DraftRecords,
    _gated_delta_rule_kernel,
    get_recurrence_arguments,
)
from actors.worker.kernels.cuda.launch import launch_kernel
from actors.worker.kernels.specs import GatedDeltaNetSpec, GatedDeltaNetWeights
from actors.worker.kernels.transfer import copy_to_device


class _LayerTensors(NamedTuple):
    conv_inputs: Tensor
    conv_outputs: Tensor
    ba: Tensor
    conv_states: Tensor
    recurrent_states: Tensor
    decay_rates: Tensor
    dt_bias: Tensor


_NUM_TENSORS = tl.constexpr(len(_LayerTensors._fields))


@triton.jit
def _get_layer_pointer(first_layer_ptr, layer_offsets_ptr, INDEX: tl.constexpr):
    """Return the pointer to tensor `INDEX` of layer `tl.program_id(2)`. It is 16-byte aligned, like the first's."""
    VALUES_PER_OFFSET: tl.constexpr = 128 // first_layer_ptr.dtype.element_ty.primitive_bitwidth
    return first_layer_ptr + tl.load(layer_offsets_ptr + tl.program_id(2) * _NUM_TENSORS + INDEX) * VALUES_PER_OFFSET


@triton.jit
def _replay_drafts_kernel(
    first_layer,  # _LayerTensors
    layer_offsets_ptr,  # int64 [num_layers, _NUM_TENSORS]: the distances from `first_layer`, in units of 16 bytes
    seq_state_info_ptr,  # [num_seqs, NUM_SEQ_FIELDS]
    NUM_KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    CONV_DIM: tl.constexpr,
    CONV_KERNEL_SIZE: tl.constexpr,
    CONV_SLOT_STRIDE: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    STATE_SLOT_STRIDE: tl.constexpr,
    MAX_DECODE_QUERY_LEN: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CONV_KERNEL_SIZE_PADDED: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """Grid: (value blocks, num_seqs, num_layers)."""
    _gated_delta_rule_kernel(
        qkvz_ptr=_get_layer_pointer(first_layer.conv_inputs, layer_offsets_ptr, 0),
        qkv_ptr=_get_layer_pointer(first_layer.conv_outputs, layer_offsets_ptr, 1),
        ba_ptr=_get_layer_pointer(first_layer.ba, layer_offsets_ptr, 2),
        conv_states_ptr=_get_layer_pointer(first_layer.conv_states, layer_offsets_ptr, 3),
        recurrent_states_ptr=_get_layer_pointer(first_layer.recurrent_states, layer_offsets_ptr, 4),
        decay_rates_ptr=_get_layer_pointer(first_layer.decay_rates, layer_offsets_ptr, 5),
        dt_bias_ptr=_get_layer_pointer(first_layer.dt_bias, layer_offsets_ptr, 6),
        seq_state_info_ptr=seq_state_info_ptr,
        output_ptr=None,
        NUM_KEY_HEADS=NUM_KEY_HEADS,
        KEY_SIZE=KEY_SIZE,
        CONV_DIM=CONV_DIM,
        QKVZ_STRIDE=CONV_DIM,
        CONV_KERNEL_SIZE=CONV_KERNEL_SIZE,
        CONV_SLOT_STRIDE=CONV_SLOT_STRIDE,
        NUM_VALUE_HEADS=NUM_VALUE_HEADS,
        VALUE_SIZE=VALUE_SIZE,
        STATE_SLOT_STRIDE=STATE_SLOT_STRIDE,
        MAX_DECODE_QUERY_LEN=MAX_DECODE_QUERY_LEN,
        CHUNK_SIZE=1,
        BLOCK_V=BLOCK_V,
        CONV_KERNEL_SIZE_PADDED=CONV_KERNEL_SIZE_PADDED,
        BLOCK_CHANNELS=BLOCK_CHANNELS,
        USE_PDL=False,
    )


class RecurrentReplay:
    """Holds the records of a backend's recurrent layers, which must all have one spec.

    It outlives executors, so that the records which memory profiling allocates count as used.
    """

    def __init__(self) -> None:
        self._layers: dict[int, _LayerTensors] = {}  # by the id of the layer's weights
        self._layer_offsets: Tensor | None = None

    @property
    def has_layers(self) -> bool:
        return bool(self._layers)

    def register_layer(
        self,
        spec: GatedDeltaNetSpec,
        states: tuple[Tensor, Tensor],
        weights: GatedDeltaNetWeights,
        ba: Tensor,
        max_num_draft_tokens: int,
    ) -> DraftRecords:
        """Return the layer's records. The first call allocates them, and so must precede graph capture."""
        conv_states, recurrent_states = states
        layer = self._layers.get(id(weights))
        if layer:
            records = DraftRecords(layer.conv_inputs, layer.conv_outputs, layer.ba)
        else:
            widths = (spec.conv_dim, spec.conv_dim, ba.shape[1])
            records = DraftRecords(*(ba.new_empty(max_num_draft_tokens, width) for width in widths))
        if layer is None or layer.recurrent_states is not recurrent_states:
            tensors = (*records, conv_states, recurrent_states, weights.decay_rates, weights.dt_bias)
            self._layers[id(weights)] = _LayerTensors(*tensors)
            self._spec = spec
            self._layer_offsets = None
        return records

    def replay_drafts(self, seq_state_info: Tensor) -> None:
        """`seq_state_info` is [num_seqs, NUM_SEQ_FIELDS], and its rows refer to the records."""
        layers = list(self._layers.values())
        first_layer = layers[0]
        if self._layer_offsets is None:
            addresses = np.array([[tensor.data_ptr() for tensor in layer] for layer in layers], np.int64)
            offsets, remainders = np.divmod(addresses - addresses[0], 16)
            assert not remainders.any()
            self._layer_offsets = copy_to_device(offsets, seq_state_info.device)
        num_value_blocks, arguments = get_recurrence_arguments(
            self._spec, (first_layer.conv_states, first_layer.recurrent_states), chunk_size=1
        )
        launch_kernel(
            _replay_drafts_kernel,
            grid=(num_value_blocks, len(seq_state_info), len(layers)),
            first_layer=first_layer,
            layer_offsets_ptr=self._layer_offsets,
            seq_state_info_ptr=seq_state_info,
            **arguments,
        )
