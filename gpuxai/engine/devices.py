"""Choosing a device, and what it computes fast."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# The major compute capabilities from which a GPU has tensor cores for float16, and for bfloat16.
_VOLTA = 7
_AMPERE = 8


def fast_dtypes(device: torch.device) -> list[torch.dtype]:
    """The 16-bit types that this hardware computes natively, best first."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major >= _AMPERE:
            return [torch.float16, torch.bfloat16]  # float16 is as fast there, and finer
        return [torch.float16] if major >= _VOLTA else []
    return [torch.bfloat16] if _cpu_has_bfloat16() else []


def _cpu_has_bfloat16() -> bool:
    if platform.machine() == "aarch64":
        if not torch.backends.mkldnn.is_available():
            return False
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())  # noqa: SLF001  # torch has no public test
    # On x86, oneDNN's test is also true of older AVX-512 chips, which emulate bfloat16 more slowly than float32.
    return torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001  # torch has no public test


def check_device(device: str | torch.device) -> torch.device:
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"Unknown device {device!r}. Use 'cpu', 'cuda', or 'cuda:N' for one GPU of several.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"gpuxai runs on CUDA and on the CPU, not on {device.type!r}. Pass device='cpu'.")
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ValueError(f"Device {str(device)!r} is not available: PyTorch sees {count} GPUs. Use device 'cpu'.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def best_device(wanted: str | torch.device | None) -> torch.device:
    """CUDA where there is one. Under torchrun, each process takes its own GPU."""
    wanted = wanted or ("cuda" if torch.cuda.is_available() else "cpu")
    if str(wanted) == "cuda" and "LOCAL_RANK" in os.environ:
        local_gpu = check_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(local_gpu)  # so that "cuda" means this one from now on, in the user's code too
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
