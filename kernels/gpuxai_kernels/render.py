"""Rendering masked copies of one input: `out[b, i] = kept[i] if masks[b, feature[i]] else hidden[i]`."""

import functools
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Renderer = Callable[[Tensor], Tensor]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A larger batch is new memory every time. NumPy asks for huge pages, which are several times quicker to touch.
_LARGE_BYTES = 1 << 25


def make_renderer(kept: Tensor, hidden: Tensor, feature: Tensor) -> Renderer:
    """Return a function from masks `[B, D]` to a new batch `[B, planes, lines, repeats, N]`.

    `kept` and `hidden` are `[planes, lines, repeats, N]`, already in the dtype and memory order that the model reads.
    `feature` is `[lines, N]`, shared by the planes and the repeats of a line. The two versions agree exactly.
    """
    version = triton_renderer if kept.is_cuda and _triton_runs(kept.device) else torch_renderer
    return version(kept.contiguous(), hidden.contiguous(), feature)


def torch_renderer(kept: Tensor, hidden: Tensor, feature: Tensor) -> Renderer:
    """Floats are chosen by `lerp`, which is exact at 0 and 1, and integers by their bits: `where` is slow on a CPU."""
    shape, copies = (1, len(feature), 1, feature.shape[1]), None
    if feature.is_cpu and feature.numel() > 1 << 16:  # in a large map, most lines may equal the one above
        fresh = torch.cat([torch.ones(1, dtype=torch.bool), (feature[1:] != feature[:-1]).any(1)])
        if 2 * fresh.sum() < len(fresh):
            feature, copies = feature[fresh], fresh.cumsum(0) - 1
    index = feature.long().reshape(1, -1)

    def look_up(masks: Tensor) -> Tensor:
        if kept.is_floating_point() and len(masks) < 32 and copies is None:
            return masks.to(kept.dtype).gather(1, index.expand(len(masks), -1)).view(-1, *shape)
        # This is the slow step, so where there are many masks, eight share it as the bits of a byte.
        rows = torch.arange(len(masks), device=masks.device)
        groups, bits = rows // 8, (1 << rows % 8).byte()[:, None]
        packed = bits.new_zeros(((len(masks) + 7) // 8, masks.shape[1])).index_add_(0, groups, masks * bits)
        keep = packed.gather(1, index.expand(len(packed), -1)).index_select(0, groups)
        keep = keep.bitwise_and_(bits).clamp_max_(1).view(len(masks), *feature.shape)
        return (keep if copies is None else keep.index_select(1, copies)).view(-1, *shape)

    def render_floats(masks: Tensor) -> Tensor:
        keep = look_up(masks).to(kept.dtype)
        out = keep if kept.shape == shape else None
        if kept.is_cpu and (size := len(masks) * kept.nbytes) > _LARGE_BYTES:
            out = torch.from_numpy(np.empty(size, np.uint8)).view(kept.dtype).view(-1, *kept.shape)
        return torch.lerp(hidden, kept, keep, out=out)

    if kept.is_floating_point():
        return render_floats
    off = hidden.view(_INTEGERS[kept.element_size()])
    change = kept.view(off.dtype) ^ off
    return lambda masks: (look_up(masks).view(torch.int8) * change).bitwise_xor_(off).view(kept.dtype)


def triton_renderer(kept: Tensor, hidden: Tensor, feature: Tensor) -> Renderer:
    """One kernel, which writes the batch once. It moves bits, so one version serves all dtypes of a size."""
    from gpuxai_kernels.render_triton import launch

    index = feature.int()[:, None].expand(kept.shape[1:]).flatten().contiguous()
    on, off = (tensor.view(_INTEGERS[kept.element_size()]) for tensor in (kept, hidden))

    def render(masks: Tensor) -> Tensor:
        out = on.new_empty((len(masks), *on.shape))
        launch(out, masks.contiguous().view(torch.uint8), on, off, index)
        return out.view(kept.dtype)

    return render


@functools.cache
def _triton_runs(device: torch.device) -> bool:
    """Triton may be absent, or lack the C compiler that it needs at run time. Only a launch can tell."""
    one = torch.ones((1, 1, 1, 1), dtype=torch.int16, device=device)
    try:
        triton_renderer(one, one, one[0, 0] - 1)(one[0, 0].bool())
    except ImportError:
        return False
    except Exception as error:
        warnings.warn(f"Triton cannot run here ({error}), so PyTorch renders the masks.", stacklevel=2)
        return False
    return True
