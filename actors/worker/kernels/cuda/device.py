"""The GPU properties that kernel launches depend on."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class DeviceProperties:
    """The defaults describe Triton's interpreter, which runs the kernels on CPU tensors."""

    device: torch.device
    name: str = "interpreter"
    capability: int = 89  # 10 * major + minor
    shared_memory_bytes: int = 99 * 1024
    num_sms: int = 4
    memory_bytes: int = 0
    l2_bytes: int = 0
    interpreted: bool = True

    @classmethod
    def from_device(cls, device: torch.device) -> "DeviceProperties":
        if device.type != "cuda":
            return cls(device)
        properties: Any = torch.cuda.get_device_properties(device)
        return cls(
            device=device,
            name=properties.name,
            capability=10 * properties.major + properties.minor,
            shared_memory_bytes=properties.shared_memory_per_block_optin,
            num_sms=properties.multi_processor_count,
            memory_bytes=properties.total_memory,
            l2_bytes=properties.L2_cache_size,
            interpreted=False,
        )

    @property
    def launch_options(self) -> dict[str, Any]:
        """Enable programmatic dependent launch (PDL) if available: a kernel starts before the previous one ends."""
        has_pdl = self.capability >= 90 and not self.interpreted
        return {"USE_PDL": True, "launch_pdl": True} if has_pdl else {"USE_PDL": False}

    def get_num_stages(self, max_num_stages: int, stage_bytes: int, reserved_bytes: int) -> int:
        """Return the number of software pipeline stages that fit in shared memory after `reserved_bytes`."""
        return max(1, min(max_num_stages, (self.shared_memory_bytes - reserved_bytes) // stage_bytes))
