"""A pytest plugin that simulates a CUDA device on the CPU, so that tests take the code paths that they take on a GPU.

    pytest -p tests.worker.cuda.simulated_gpu -k cuda tests/worker/spec_decode/test_verification.py

A tensor is on the device if its storage is marked. As on a GPU, it is an error to mix host and device tensors, to pass
a host tensor to a kernel, and to synchronize during graph capture. A graph replays the captured calls on the captured
memory, and fails if that has been freed. Kernels run in Triton's interpreter, except during start-up, whose results
nothing reads. Streams, dependent launch, timing and other processes are not simulated.
"""

import os
import tempfile
import threading
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from functools import wraps
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves, tree_map_only

os.environ["TRITON_INTERPRET"] = "1"  # before any import of Triton

GPU = torch.device("cuda", 0)
MEMORY_BYTES = 2**30
GPU_TENSOR_PROPERTIES = {"device": GPU, "is_cuda": True, "is_cpu": False}
DEVICE_PARSERS = {"device", "_parse_to"}
# Functions whose tensor arguments may be on different devices.
TRANSFER_FUNCTIONS = {"to", "cpu", "cuda", "type_as", "copy_", "tensor", "as_tensor"}
METADATA_FUNCTIONS = {"view_as", "expand_as", "reshape_as", "__set__", "_has_compatible_shallow_copy_type"}
INDEXING_FUNCTIONS = {"__getitem__", "__setitem__"}
SYNCHRONIZING_FUNCTIONS = {
    *("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"),
    *("equal", "nonzero", "unique", "masked_select", "bincount"),
}

state = SimpleNamespace(capturing_graph=None, forbids_synchronization=False, skips_kernels=False)


def is_on_gpu(tensor):
    has_storage = not torch._C._functorch.is_batchedtensor(tensor)  # transformers builds masks with vmap
    return has_storage and getattr(tensor.untyped_storage(), "is_on_gpu", False)


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def check_synchronization(name):
    if state.capturing_graph or state.forbids_synchronization:
        raise RuntimeError(f"{name} synchronizes with the device")


@dataclass
class CapturedTensor:
    """Like an address in a graph, it does not keep its memory allocated."""

    storage_reference: weakref.ref
    dtype: torch.dtype
    layout: tuple

    @classmethod
    def from_tensor(cls, tensor):
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return cls(weakref.ref(tensor.untyped_storage()), tensor.dtype, layout)

    def get_tensor(self):
        storage = self.storage_reference()
        assert storage is not None, "a graph refers to memory that was freed after its capture"
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class SimulatedEvent:
    def __init__(self, enable_timing=False):
        pass

    def record(self):
        pass

    def synchronize(self):
        check_synchronization("Event.synchronize")

    def elapsed_time(self, end_event):
        return 1.0


class SimulatedStream:
    def record_event(self):
        return SimulatedEvent()


class SimulatedGraph:
    def __init__(self):
        self._calls = []

    def capture_begin(self, pool, capture_error_mode):
        state.capturing_graph = self

    def capture_end(self):
        state.capturing_graph = None

    def record_call(self, function, args, kwargs, new_tensors=()):
        def capture_tensor(tensor):
            return CapturedTensor.from_tensor(tensor) if is_on_gpu(tensor) else tensor.clone()

        self._calls.append((function, tree_map_only(torch.Tensor, capture_tensor, (args, kwargs)), new_tensors))

    def replay(self):
        with torch._C.DisableTorchFunction():
            for function, arguments, new_tensors in self._calls:
                args, kwargs = tree_map_only(CapturedTensor, CapturedTensor.get_tensor, arguments)
                result = function(*args, **kwargs)
                for tensor, values in zip(new_tensors, list_tensors(result), strict=bool(new_tensors)):
                    tensor.copy_(values)


class SimulatedDeviceMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__" and function.__self__.__name__ in GPU_TENSOR_PROPERTIES and is_on_gpu(args[0]):
            return GPU_TENSOR_PROPERTIES[function.__self__.__name__]
        if name == "__get__" or name in DEVICE_PARSERS:
            return function(*args, **kwargs)
        if _device.CURRENT_DEVICE and function in _device._device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = _device.CURRENT_DEVICE
        kwargs.pop("pin_memory", None)
        inputs = list_tensors((args, kwargs))
        has_gpu_input = any(map(is_on_gpu, inputs))
        device_type, args = extract_device_type(name, args, kwargs)
        if not has_gpu_input and device_type != "cuda":
            return function(*args, **kwargs)
        returns_on_gpu = device_type in (None, "cuda")
        check_call(name, args, kwargs, inputs, returns_on_gpu)
        function = CPU_EQUIVALENTS.get(name, function)
        result = function(*args, **kwargs)
        if name in TRANSFER_FUNCTIONS and name != "copy_" and is_on_gpu(result) != returns_on_gpu:
            result = result.clone()
        input_storage_ids = {id(tensor.untyped_storage()) for tensor in inputs}
        new_tensors = [
            tensor for tensor in list_tensors(result) if id(tensor.untyped_storage()) not in input_storage_ids
        ]
        for tensor in new_tensors:
            tensor.untyped_storage().is_on_gpu = returns_on_gpu
        if state.capturing_graph and (list_tensors(result) or name == "__setitem__"):
            state.capturing_graph.record_call(function, args, kwargs, new_tensors)
        return result


def extract_device_type(name, args, kwargs):
    """Return the type of the device that a call requests, or None, and `args`. Replace a CUDA device by the CPU."""
    device_type = None
    if name in ("cpu", "cuda"):
        return name, args[:1]
    if name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], torch.Tensor):
        return "cuda" if is_on_gpu(args[1]) else "cpu", args
    if name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
        device_type = torch.device(args[1]).type
        args = (args[0], "cpu" if device_type == "cuda" else args[1], *args[2:])
    elif kwargs.get("device") is not None:
        device_type = torch.device(kwargs["device"]).type
        kwargs["device"] = "cpu" if device_type == "cuda" else kwargs["device"]
    if name == "to" and len(args) > 3:
        kwargs["non_blocking"] = args[3]
        args = args[:3]
    if name == "to" and device_type is None and not is_on_gpu(args[0]):
        return "cpu", args
    return device_type, args


def check_call(name, args, kwargs, inputs, returns_on_gpu):
    host_inputs = [tensor for tensor in inputs if tensor.dim() and not is_on_gpu(tensor)]
    if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
        raise TypeError("cannot convert a CUDA tensor to numpy")
    if name in SYNCHRONIZING_FUNCTIONS:
        check_synchronization(name)
    elif name in TRANSFER_FUNCTIONS:
        is_transfer = not inputs or host_inputs or not returns_on_gpu
        if is_transfer and (state.capturing_graph or not kwargs.get("non_blocking")):
            check_synchronization(name)
    elif name in INDEXING_FUNCTIONS:
        indices = list_tensors(args[1])
        if not is_on_gpu(args[0]) and any(map(is_on_gpu, indices)):
            raise RuntimeError("a host tensor has indices on the device")
        if host_inputs or any(index.dtype == torch.bool for index in indices):
            check_synchronization(name)
    elif host_inputs and name not in METADATA_FUNCTIONS and not name.endswith("_like"):
        raise RuntimeError(f"{name} has tensors on two devices, cuda:0 and cpu")


def multiply_matrices(left, right, out_dtype=None, out=None):
    return torch.mm(left.to(out_dtype or left.dtype), right.to(out_dtype or right.dtype), out=out)


def multiply_scaled_matrices(left, right, left_scales, right_scales, out_dtype, use_fast_accum):
    left_scales, right_scales = torch.atleast_2d(left_scales, right_scales)
    left = left.float() * left_scales.repeat_interleave(left.shape[1] // left_scales.shape[1], 1)
    right = right.float() * right_scales.repeat_interleave(len(right) // len(right_scales), 0)
    return (left @ right).to(out_dtype)


def compute_attention(query, key, value, attn_bias, compute_log_sumexp, is_causal, scale):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, scale=scale)


CPU_EQUIVALENTS = {
    "cuda": lambda tensor: tensor,
    "mm": multiply_matrices,
    "_scaled_mm": multiply_scaled_matrices,
    "_scaled_dot_product_cudnn_attention": compute_attention,
}


def patch_torch(monkeypatch):
    properties = SimpleNamespace(
        name="simulated GPU",
        uuid="0",
        major=9,
        minor=0,
        shared_memory_per_block_optin=227 * 1024,
        multi_processor_count=4,
        total_memory=MEMORY_BYTES,
        L2_cache_size=0,
    )
    results = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "get_device_capability": (properties.major, properties.minor),
        "mem_get_info": (MEMORY_BYTES, MEMORY_BYTES),
        "current_stream": SimulatedStream(),
        "graph_pool_handle": None,
        "stream": nullcontext(),
        **dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved"], 0),
        **dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "reset_peak_memory_stats"]),
    }
    for name, result in results.items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, result=result, **kwargs: result)
    monkeypatch.setattr(torch.cuda, "Event", SimulatedEvent)
    monkeypatch.setattr(torch.cuda, "Stream", SimulatedStream)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimulatedGraph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(state.capturing_graph))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: check_synchronization("synchronize"))
    monkeypatch.setattr(
        torch.cuda, "set_sync_debug_mode", lambda mode: setattr(state, "forbids_synchronization", mode == "error")
    )

    def run_thread(thread, original=threading.Thread.run):
        with SimulatedDeviceMode():
            original(thread)

    monkeypatch.setattr(threading.Thread, "run", run_thread)


def patch_kernel_launches(monkeypatch):
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction
    from triton.tools.tensor_descriptor import TensorDescriptor

    from benchmarks.harness.triton_interpreter import patch_interpreter

    def interpret_kernel(kernel, original=InterpretedFunction.run, **arguments):
        if not state.skips_kernels:
            with patch_interpreter():
                original(kernel, **arguments | {"USE_PDL": False})

    def launch_kernel(kernel, **arguments):
        with torch._C.DisableTorchFunction():
            for leaf in tree_leaves(arguments):
                argument = leaf.base if isinstance(leaf, TensorDescriptor) else leaf
                if isinstance(argument, torch.Tensor):
                    assert is_on_gpu(argument), f"{kernel.fn.__name__} has a host tensor"
                else:  # Triton's launcher rejects numpy's scalars
                    assert type(argument) in (int, float, bool, str, type(None), tl.constexpr), argument
            if state.capturing_graph:
                state.capturing_graph.record_call(interpret_kernel, (kernel,), arguments)
            else:
                interpret_kernel(kernel, **arguments)

    monkeypatch.setattr(InterpretedFunction, "run", launch_kernel)


def patch_start_up(monkeypatch):
    from actors.worker.kernels.cuda import autotuner
    from actors.worker.kernels.cuda.encoder_backend import CudaEncoderExecutor
    from actors.worker.model_runner import TorchModelRunner

    def skip_kernels(function):
        @wraps(function)
        def call_without_kernels(*args, **kwargs):
            with pytest.MonkeyPatch.context() as patches:
                patches.setattr(state, "skips_kernels", True)
                patches.setattr(autotuner, "compute_row_error", lambda actual, expected: 0.0)
                return function(*args, **kwargs)

        return call_without_kernels

    monkeypatch.setattr(TorchModelRunner, "__init__", skip_kernels(TorchModelRunner.__init__))
    monkeypatch.setattr(CudaEncoderExecutor, "warm_up", skip_kernels(CudaEncoderExecutor.warm_up))
    monkeypatch.setattr("actors.worker.device_memory.GPU_RESERVED_BYTES", 0)
    monkeypatch.setattr("actors.worker.kernels.cuda.dequantize._build_dequantize_ptx", lambda scheme, dtype: None)


def pytest_configure(config):
    assets_directory = tempfile.TemporaryDirectory()  # for the autotuner's choices
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", assets_directory.name)
    patch_kernel_launches(monkeypatch)
    patch_start_up(monkeypatch)
    patch_torch(monkeypatch)
    config.add_cleanup(assets_directory.cleanup)
    config.add_cleanup(monkeypatch.undo)


@pytest.fixture(autouse=True, scope="session")
def simulated_device():
    with SimulatedDeviceMode():
        yield
