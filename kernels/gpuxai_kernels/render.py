"""Rendering masked copies of one input: `out[b, i] = kept[i] if masks[b, feature[i]] else hidden[i]`."""

import functools
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Renderer = Callable[[Tensor], Tensor]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes
# A larger batch gets fresh pages from the system every time. NumPy asks for huge pages, which are several times
# quicker to touch, so it allocates those.
_LARGE_BATCH_BYTES = 1 << 25
_LARGE_MAP_ELEMENTS = 1 << 16  # a larger map is worth searching for lines that equal the one above
_LEAST_MASKS_TO_PACK = 32  # for fewer, packing masks into bits costs more than it saves


def make_renderer(kept: Tensor, hidden: Tensor, feature: Tensor) -> Renderer:
    """Return a function from masks `[B, D]` to a new batch `[B, planes, lines, repeats, N]`.

    Triton does the work on a GPU where it can run, and PyTorch elsewhere. The two agree exactly.

    Args:
        kept, hidden: `[planes, lines, repeats, N]`, already in the dtype and memory order that the model reads.
            For an image, the planes are its channels, `lines * repeats` is its height, and N is its width.
        feature: `[lines, N]`, each element's column in a mask. All planes, and all repeats of a line, share it.
    """
    kept, hidden = kept.contiguous(), hidden.contiguous()
    if kept.is_cuda and _triton_runs(kept.device):
        return triton_renderer(kept, hidden, feature)
    return torch_renderer(kept, hidden, feature)


def torch_renderer(kept: Tensor, hidden: Tensor, feature: Tensor) -> Renderer:
    """The PyTorch version. It avoids `torch.where`, which is slow on a CPU."""
    if kept.is_floating_point():
        return _float_renderer(kept, hidden, _MaskLookup(feature))
    return _integer_renderer(kept, hidden, _MaskLookup(feature))


def triton_renderer(kept: Tensor, hidden: Tensor, feature: Tensor) -> Renderer:
    """One kernel, which writes the batch once. It moves bits, so one compiled version serves all dtypes of a size."""
    from gpuxai_kernels.render_triton import launch

    plane_features = feature.int()[:, None].expand(kept.shape[1:]).flatten().contiguous()
    kept_bits, hidden_bits = _as_integers(kept), _as_integers(hidden)

    def render(masks: Tensor) -> Tensor:
        out = kept_bits.new_empty((len(masks), *kept.shape))
        launch(out, masks.contiguous().view(torch.uint8), kept_bits, hidden_bits, plane_features)
        return out.view(kept.dtype)

    return render


class _MaskLookup:
    """Turns masks over features into masks over elements. This gather is the slow step of the PyTorch version."""

    def __init__(self, feature: Tensor) -> None:
        n_lines, line_length = feature.shape
        self._shape = (1, n_lines, 1, line_length)
        # If most lines equal the one above, only the others are looked up, and this says which each line copies.
        self._source_lines: Tensor | None = None
        if feature.is_cpu and feature.numel() > _LARGE_MAP_ELEMENTS:
            differs_from_above = (feature[1:] != feature[:-1]).any(1)
            is_new = torch.cat([torch.ones(1, dtype=torch.bool), differs_from_above])
            if 2 * is_new.sum() < n_lines:
                feature = feature[is_new]
                self._source_lines = is_new.cumsum(0) - 1
        self._lines_shape = feature.shape
        self._index = feature.long().reshape(1, -1)

    def as_floats(self, masks: Tensor, dtype: torch.dtype) -> Tensor:
        """`[B, 1, lines, 1, N]`, new: 1 where an element is kept, and 0 where it is hidden."""
        if len(masks) < _LEAST_MASKS_TO_PACK and self._source_lines is None:
            return self._gather(masks.to(dtype)).view(-1, *self._shape)
        return self.as_bytes(masks).to(dtype)

    def as_bytes(self, masks: Tensor) -> Tensor:
        """The same in uint8. Eight masks are packed into the bits of a byte, and so share one gather."""
        n_masks, n_features = masks.shape
        rows = torch.arange(n_masks, device=masks.device)
        byte_of_row = rows // 8
        bit_of_row = (1 << (rows % 8)).byte()[:, None]
        n_bytes = (n_masks + 7) // 8
        packed = bit_of_row.new_zeros((n_bytes, n_features)).index_add_(0, byte_of_row, masks * bit_of_row)

        keep = self._gather(packed).index_select(0, byte_of_row)
        keep = keep.bitwise_and_(bit_of_row).clamp_max_(1).view(n_masks, *self._lines_shape)
        if self._source_lines is not None:
            keep = keep.index_select(1, self._source_lines)
        return keep.view(-1, *self._shape)

    def _gather(self, by_feature: Tensor) -> Tensor:
        return by_feature.gather(1, self._index.expand(len(by_feature), -1))


def _float_renderer(kept: Tensor, hidden: Tensor, lookup: _MaskLookup) -> Renderer:
    """Floats are chosen by `lerp`, which is exact at weights of 0 and 1."""

    def render(masks: Tensor) -> Tensor:
        keep = lookup.as_floats(masks, kept.dtype)
        n_bytes = len(masks) * kept.nbytes
        out = None
        if kept.is_cpu and n_bytes > _LARGE_BATCH_BYTES:
            out = torch.from_numpy(np.empty(n_bytes, np.uint8)).view(kept.dtype).view(-1, *kept.shape)
        elif keep.shape[1:] == kept.shape:
            out = keep  # the batch can overwrite its own weights
        return torch.lerp(hidden, kept, keep, out=out)

    return render


def _integer_renderer(kept: Tensor, hidden: Tensor, lookup: _MaskLookup) -> Renderer:
    """Integers are chosen by their bits, as `hidden ^ (keep * (kept ^ hidden))`."""
    hidden_bits = _as_integers(hidden)
    differing_bits = _as_integers(kept) ^ hidden_bits

    def render(masks: Tensor) -> Tensor:
        keep = lookup.as_bytes(masks).view(torch.int8)
        return (keep * differing_bits).bitwise_xor_(hidden_bits).view(kept.dtype)

    return render


def _as_integers(tensor: Tensor) -> Tensor:
    """A view of the same bits as signed integers."""
    return tensor.view(_INTEGERS[tensor.element_size()])


@functools.cache
def _triton_runs(device: torch.device) -> bool:
    """Triton may be absent, or lack the C compiler that it needs at run time. Only a launch can tell."""
    pixel = torch.ones((1, 1, 1, 1), dtype=torch.int16, device=device)
    feature = torch.zeros((1, 1), dtype=torch.int16, device=device)
    masks = torch.ones((1, 1), dtype=torch.bool, device=device)
    try:
        triton_renderer(pixel, pixel, feature)(masks)
    except ImportError:
        return False
    except Exception as error:
        warnings.warn(f"Triton cannot run here ({error}), so PyTorch renders the masks.", stacklevel=2)
        return False
    return True
