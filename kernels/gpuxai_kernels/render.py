"""Rendering masked copies of one input: `out[b, i] = kept[i] if masks[b, feature[i]] else hidden[i]`."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

Renderer = Callable[[Tensor], Tensor]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def make_renderer(kept: Tensor, hidden: Tensor, feature: Tensor) -> Renderer:
    """Return a function from masks `[B, D]` to a new batch `[B, planes, N]`.

    `kept` and `hidden` are `[planes, N]`, already in the dtype and memory order that the model reads.
    `feature` is `[N]`, shared by the planes. Both versions only move bits, so they agree exactly.
    """
    bits = _INTEGERS[kept.element_size()]
    version = triton_renderer if kept.is_cuda and _triton_runs(kept.device) else torch_renderer
    render = version(kept.contiguous().view(bits), hidden.contiguous().view(bits), feature)
    return lambda masks: render(masks).view(kept.dtype)


def torch_renderer(kept: Tensor, hidden: Tensor, feature: Tensor) -> Renderer:
    """Select with bitwise operations on integers, which on a CPU is several times faster than `where`."""
    difference = kept ^ hidden
    index = feature.long()

    def render(masks: Tensor) -> Tensor:
        select = (-masks.to(kept.dtype)).gather(1, index.expand(len(masks), -1))[:, None]
        changed = select.bitwise_and_(difference) if len(kept) == 1 else select & difference
        return changed.bitwise_xor_(hidden)

    return render


def triton_renderer(kept: Tensor, hidden: Tensor, feature: Tensor) -> Renderer:
    """Select in one kernel, which writes the batch once."""
    from gpuxai_kernels.render_triton import launch

    index = feature.int().contiguous()

    def render(masks: Tensor) -> Tensor:
        out = kept.new_empty((len(masks), *kept.shape))
        launch(out, masks.contiguous().view(torch.uint8), kept, hidden, index)
        return out

    return render


@functools.cache
def _triton_runs(device: torch.device) -> bool:
    """Triton may be absent, or lack the C compiler that it needs at run time. Only a launch can tell."""
    one = torch.ones((1, 1), dtype=torch.int16, device=device)
    try:
        triton_renderer(one, one, one[0] - 1)(one.bool())
    except ImportError:
        return False
    except Exception as error:
        warnings.warn(f"Triton cannot run here ({error}), so PyTorch renders the masks.", stacklevel=2)
        return False
    return True
