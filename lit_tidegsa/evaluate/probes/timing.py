"""The clock of the probes that measure speed."""

import platform
import time

import torch


def now(device: torch.device) -> float:
    """Milliseconds, once the device has done what it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return 1e3 * time.perf_counter()


def hardware(weight: torch.Tensor) -> str:
    """Where and how a model with this weight runs. Times compare only where it is the same."""
    if weight.device.type == "cuda":
        name = torch.cuda.get_device_name(weight.device)
    else:
        name = f"{weight.device.type} ({platform.machine()}, threads: {torch.get_num_threads()})"
    return f"{name}, {str(weight.dtype).removeprefix('torch.')}"
