"""Choosing a device, and what it computes fast."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def fast_dtypes(device: torch.device) -> list[torch.dtype]:
    """The 16-bit types that this hardware computes natively, best first."""
    if device.type == "cuda":  # float16 is as fast as bfloat16 there, and finer
        major = torch.cuda.get_device_capability(device)[0]
        return [torch.float16] * (major >= 7) + [torch.bfloat16] * (major >= 8)
    if platform.machine() == "aarch64":
        native = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    else:  # oneDNN also emulates bfloat16 on older AVX-512 chips, more slowly than float32
        native = torch.cpu._is_avx512_bf16_supported()
    return [torch.bfloat16] if native else []


def check_device(device: str | torch.device) -> torch.device:
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"Unknown device {device!r}. Use 'cpu', 'cuda', or 'cuda:N' for one GPU of several.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"gpuxai runs on CUDA and on the CPU, not on {device.type!r}. Pass device='cpu'.")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"Device {str(device)!r} is not available: PyTorch sees {count} GPUs. Use device 'cpu'.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def best_device(wanted: str | torch.device | None) -> torch.device:
    """CUDA where there is one. Under torchrun, each process takes its own GPU."""
    wanted = wanted or ("cuda" if torch.cuda.is_available() else "cpu")
    if str(wanted) == "cuda" and "LOCAL_RANK" in os.environ:
        own = check_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(own)  # so that a factory's .cuda() means this one too
    return check_device(wanted)


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """PyTorch's threads on the CPU, for a while. None leaves them as they are."""
    before = torch.get_num_threads()
    if count is None or count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
