"""Decides, from a model's trace, which of its modules run on the backend's kernels and how they are sharded."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from actors.worker.layers.mlp import can_shard_mlp
from actors.worker.loading.quant_policy import ParamCounts
from actors.worker.models.transformers_backend.config import TRACE_DTYPE
from actors.worker.models.transformers_backend.experts import ExpertsPlan, plan_experts
from actors.worker.models.transformers_backend.linear import get_linear_shape
from actors.worker.models.transformers_backend.mlp import GatedMLPPlan, plan_gated_mlp
from actors.worker.models.transformers_backend.module_loader import ROUTER_PATTERN
from actors.worker.models.transformers_backend.parallel_linear import LinearPlan, get_parallel_style
from actors.worker.models.transformers_backend.tracer import ModelTrace
from actors.worker.quantization.quantized_weight import MIN_GROUP_SIZE


@dataclass(frozen=True)
class ReplacementPlan:
    tp_size: int
    linear_groups: list[list[LinearPlan]]  # the layers of a group are fused, and are in the order of their calls
    mlps: list[GatedMLPPlan]
    experts: list[ExpertsPlan]
    torch_module_names: list[str]  # the linear layers and experts that keep running transformers' code

    @property
    def linears(self) -> list[LinearPlan]:
        return [plan for group in self.linear_groups for plan in group]

    def count_params(self) -> ParamCounts:
        """Return the sizes of the replaced layers."""
        param_counts = {
            group[0].name: sum(plan.output_size * plan.input_size for plan in group) for group in self.linear_groups
        }
        for plan in self.list_feedforward_plans():
            param_counts |= plan.count_params()
        return param_counts

    def list_feedforward_plans(self) -> list[GatedMLPPlan | ExpertsPlan]:
        return [*self.mlps, *self.experts]

    def list_unaligned_names(self) -> list[str]:
        """Return the linear layers and MLPs whose shards do not consist of whole quantization groups."""
        names = [
            plan.name
            for plan in self.linears
            if plan.input_size % (MIN_GROUP_SIZE * self.tp_size if plan.is_rowwise else MIN_GROUP_SIZE)
        ]
        for mlp in self.mlps:
            if mlp.hidden_size % MIN_GROUP_SIZE or not can_shard_mlp(
                mlp.intermediate_size, self.tp_size, MIN_GROUP_SIZE
            ):
                names += mlp.count_params()
        return names

    def is_shardable(self) -> bool:
        if not all(plan.supports_tp_size(self.tp_size) for plan in self.linears):
            return False
        return all(plan.intermediate_size >= self.tp_size for plan in self.list_feedforward_plans())


def plan_replacements(model: PreTrainedModel, trace: ModelTrace, tp_size: int) -> ReplacementPlan:
    """`model` is on the meta device, and `trace` is of its unsharded step."""
    kernel_names = _select_kernel_linears(trace)
    torch_module_names = [name for name in trace.count_linear_calls() if name not in kernel_names]
    mlps = []
    for parent_name in dict.fromkeys(name.rpartition(".")[0] for name in trace.count_linear_calls()):
        mlp = plan_gated_mlp(parent_name, model.get_submodule(parent_name))
        if mlp and kernel_names >= {mlp.gate_name, mlp.up_name, mlp.down_name}:
            kernel_names -= {mlp.gate_name, mlp.up_name, mlp.down_name}
            mlps.append(mlp)
    experts = []
    for name in dict.fromkeys(trace.expert_names):
        is_read_directly = any(tensor_name.startswith(f"{name}.") for tensor_name in trace.read_tensor_names)
        experts_plan = plan_experts(name, model.get_submodule(name))
        if experts_plan and name.endswith(".experts") and not is_read_directly:
            experts.append(experts_plan)
        else:
            torch_module_names.append(name)
    linear_groups = _group_linears(model, trace, kernel_names, tp_size)
    return ReplacementPlan(tp_size, linear_groups, mlps, experts, torch_module_names)


def _select_kernel_linears(trace: ModelTrace) -> set[str]:
    """Exclude the layers whose weights the model reads itself, or that need the precision of its own code."""
    excluded_names = {call.name for call in trace.linear_calls if call.input_dtype != TRACE_DTYPE}
    excluded_names |= {name.rpartition(".")[0] for name in trace.read_tensor_names}
    return {
        name for name in trace.count_linear_calls() if name not in excluded_names and not ROUTER_PATTERN.search(name)
    }


def _group_linears(model: PreTrainedModel, trace: ModelTrace, names: set[str], tp_size: int) -> list[list[LinearPlan]]:
    call_counts = trace.count_linear_calls()
    groups: dict[object, list[LinearPlan]] = {}
    for call in trace.linear_calls:
        if call.name in names:
            plan = _plan_linear(model, trace, call.name, tp_size)
            if call_counts[call.name] == 1 and plan.style in ("replicate", "colwise"):
                groups.setdefault((call.input_key, call.name.rpartition(".")[0], plan.has_bias), []).append(plan)
            else:
                groups[call.name] = [plan]
    return list(groups.values())


def _plan_linear(model: PreTrainedModel, trace: ModelTrace, name: str, tp_size: int) -> LinearPlan:
    module = model.get_submodule(name)
    output_size, input_size = get_linear_shape(module)
    style = get_parallel_style(model.tp_plan or {}, name) if tp_size > 1 else "replicate"
    head_size = None
    for call in trace.attention_calls if style == "colwise" else ():
        spec = call.spec
        is_kv_projection = name.startswith(f"{call.module_name}.") and output_size == spec.num_kv_heads * spec.head_size
        if is_kv_projection and spec.num_kv_heads < min(tp_size, spec.num_heads):
            head_size = spec.head_size
    return LinearPlan(name, output_size, input_size, module.bias is not None, style, head_size)
