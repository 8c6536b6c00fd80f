"""Initializes a rank's CUDA device and its tensor-parallel process group."""

import ctypes
import os
import socket
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from actors.errors import ModelLoadError
from actors.settings import ModelSettings

OUT_OF_MEMORY_ERRORS = (MemoryError, torch.OutOfMemoryError)
# The Engine's timeouts name the cause of a hang, so the process group's timeout must expire later than they do.
_TIMEOUT_MARGIN = timedelta(minutes=10)


def check_cuda_driver() -> None:
    """Raise ModelLoadError if this node has a GPU whose driver is too old for torch, which then only finds none."""
    if not torch.version.cuda or not torch.cuda.device_count():  # NVML counts the GPUs with any driver
        return
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError as error:
        raise ModelLoadError(f"this node has a GPU, but its CUDA driver cannot be loaded: {error}") from None
    major, remainder = divmod(version.value, 1000)  # 12040 is 12.4
    if major < int(torch.version.cuda.partition(".")[0]):  # a driver runs every minor version of its major version
        raise ModelLoadError(
            f"the NVIDIA driver supports CUDA {major}.{remainder // 10}, but torch {torch.__version__} needs CUDA "
            f"{torch.version.cuda}; upgrade the driver, install a torch build for CUDA {major}, or set `device: cpu`"
        )


def set_cuda_device(index: int) -> None:
    if not torch.cuda.is_available():
        check_cuda_driver()
        raise ModelLoadError(
            f"device is cuda, but torch {torch.__version__} cannot use this node's GPU; try `device: cpu`"
        )
    torch.cuda.set_device(index)


def init_process_group(
    settings: ModelSettings, rank: int, host: str, store_address: tuple[str, int], listener: socket.socket | None
) -> None:
    """Initialize the default process group on the interface that has the address `host`.

    Rank 0 passes the `listener` that is bound to `store_address`, so that the store listens on no other address.
    """
    world_size = settings.tensor_parallel_size
    timeout = timedelta(seconds=settings.load_timeout_s + settings.step_timeout_s) + _TIMEOUT_MARGIN
    listen_fd = listener.detach() if listener else None
    store = dist.TCPStore(*store_address, world_size, is_master=rank == 0, timeout=timeout, master_listen_fd=listen_fd)
    pin_socket_interface(host)
    has_exclusive_gpu = settings.device == "cuda" and settings.gpus_per_rank == 1  # NCCL rejects a shared GPU
    backend = "nccl" if has_exclusive_gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    all_gather_int(rank)  # NCCL connects at the first collective, which must fall within the Engine's join timeout


def pin_socket_interface(host: str) -> None:
    """Gloo and NCCL open unauthenticated ports, by default on an external interface. Existing variables are kept."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without "=", NCCL matches a prefix


def all_gather_logits(local_logits: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """Concatenate the ranks' vocabulary shards, and drop the last one's padding."""
    shards = local_logits.new_empty(dist.get_world_size(), *local_logits.shape)
    dist.all_gather(list(shards), local_logits.contiguous())
    return shards.transpose(0, 1).flatten(1)[:, :vocab_size]


def all_gather_int(value: int) -> list[int]:
    """Return each rank's 64-bit `value`. Torch's object collectives would unpickle data from the network."""
    if not dist.is_initialized():
        return [value]
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    values = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=device)
    values[dist.get_rank()] = value
    dist.all_reduce(values)
    return values.tolist()
