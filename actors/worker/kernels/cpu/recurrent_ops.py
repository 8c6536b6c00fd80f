"""Records the kernel calls of a recurrent layer, and those that replay its accepted drafts."""

from torch import Tensor

from actors.worker.kernels.cpu.gated_delta_net import compile_gated_delta_rule, compile_record_drafts, get_state_size
from actors.worker.kernels.cpu.memory import allocate
from actors.worker.kernels.cpu.recorder import CallRecorder, CpuActivations
from actors.worker.kernels.specs import (
    GatedDeltaNetSpec,
    GatedDeltaNetWeights,
)


def record_gated_delta_rule(
    recorder: CallRecorder,
    qkvz: CpuActivations,
    ba: CpuActivations,
    spec: GatedDeltaNetSpec,
    states: Tensor,
    weights: GatedDeltaNetWeights,
) -> CpuActivations:
    out = recorder.allocate_activations(spec.num_value_heads * spec.value_size)
    layer_arguments = {
        "qkvz_stride": qkvz.stride,
        "ba_stride": ba.stride,
        "num_key_heads": spec.num_key_heads,
        "num_value_heads": spec.num_value_heads,
        "key_size": spec.key_size,
        "value_size": spec.value_size,
        "conv_kernel_size": spec.conv_kernel_size,
        "states": states,
        "state_size": get_state_size(spec),
        "conv_weight": weights.conv_weight,
        "decay_rates": weights.decay_rates,
        "dt_bias": weights.dt_bias,
        "norm_weight": weights.norm.weight,
        "eps": weights.norm.eps,
    }
    kernel = compile_gated_delta_rule()
    recorder.record_kernel_call(
        kernel, **layer_arguments, qkvz=qkvz.data, ba=ba.data, out=out.data, out_stride=out.stride
    )
    if recorder.limits.max_num_recorded_drafts:
        recorded_inputs = {"qkvz": _record_draft_rows(recorder, qkvz), "ba": _record_draft_rows(recorder, ba)}
        recorder.record_replay_call(kernel, **layer_arguments, **recorded_inputs, out=None, out_stride=0)
    return out


def _record_draft_rows(recorder: CallRecorder, x: CpuActivations) -> Tensor:
    """Return a buffer that receives the draft tokens' rows of `x` at each step."""
    max_num_records = recorder.limits.max_num_recorded_drafts
    records = allocate(4 * max_num_records * x.stride)
    recorder.record_kernel_call(
        compile_record_drafts(), x=x.data, stride=x.stride, records=records, max_num_records=max_num_records
    )
    return records
