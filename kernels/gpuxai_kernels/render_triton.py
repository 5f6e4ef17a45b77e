"""The Triton kernel of `render.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
ROWS = 8  # masks per program, which share one read of the input


# These three change from batch to batch, and each specialisation would be compiled in the middle of a run.
@triton.jit(do_not_specialize=["masks", "n_masks", "n_features"])  # type: ignore[untyped-decorator]
def render_kernel(  # type: ignore[no-untyped-def]  # Triton reads annotations as argument types
    out, masks, kept, hidden, feature, n_masks, n_features, n_elements, plane, BLOCK: tl.constexpr, ROWS: tl.constexpr
):
    blocks = (n_elements + BLOCK - 1) // BLOCK
    program = tl.program_id(0).to(tl.int64)
    element = program % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = element < n_elements
    index = tl.load(feature + element % plane, mask=inside, other=0)
    on = tl.load(kept + element, mask=inside)
    off = tl.load(hidden + element, mask=inside)
    for step in tl.static_range(ROWS):
        row = program // blocks * ROWS + step
        live = inside & (row < n_masks)
        keep = tl.load(masks + row * n_features + index, mask=live, other=0)
        tl.store(out + row * n_elements + element, tl.where(keep != 0, on, off), mask=live)


def launch(out: Tensor, masks: Tensor, kept: Tensor, hidden: Tensor, feature: Tensor) -> None:
    # One grid axis, since CUDA allows only 65,535 programs along the others.
    grid = (triton.cdiv(kept.numel(), BLOCK) * triton.cdiv(len(masks), ROWS),)
    with torch.cuda.device_of(out):
        render_kernel[grid](
            out, masks, kept, hidden, feature, *masks.shape, kept.numel(), len(feature), BLOCK=BLOCK, ROWS=ROWS
        )
