"""The Triton kernel of `render.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024  # elements per program
ROWS = 8  # masks per program, which share one read of the input


# These three change from batch to batch, and each specialisation would be compiled in the middle of a run.
@triton.jit(do_not_specialize=["masks", "n_masks", "n_features"])  # type: ignore[untyped-decorator]
def render_kernel(  # type: ignore[no-untyped-def]  # Triton reads annotations as argument types
    out,  # [n_masks, n_elements]
    masks,  # [n_masks, n_features] uint8
    kept,  # [n_elements]
    hidden,  # [n_elements]
    feature,  # [plane_size]: each element's column in a mask, the same in every plane
    n_masks,
    n_features,
    n_elements,
    plane_size,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Each program writes one block of elements, in ROWS rows of the batch."""
    n_blocks = (n_elements + BLOCK - 1) // BLOCK
    program = tl.program_id(0).to(tl.int64)  # offsets into a large batch overflow 32 bits
    first_row = (program // n_blocks) * ROWS
    elements = (program % n_blocks) * BLOCK + tl.arange(0, BLOCK)
    in_input = elements < n_elements

    columns = tl.load(feature + elements % plane_size, mask=in_input, other=0)
    kept_values = tl.load(kept + elements, mask=in_input)
    hidden_values = tl.load(hidden + elements, mask=in_input)
    for step in tl.static_range(ROWS):
        row = first_row + step
        in_batch = in_input & (row < n_masks)
        keep = tl.load(masks + row * n_features + columns, mask=in_batch, other=0)
        tl.store(out + row * n_elements + elements, tl.where(keep != 0, kept_values, hidden_values), mask=in_batch)


def launch(out: Tensor, masks: Tensor, kept: Tensor, hidden: Tensor, feature: Tensor) -> None:
    """Fill `out`. All tensors are contiguous, and hold the elements that the kernel's arguments describe."""
    n_masks, n_features = masks.shape
    # One grid axis, since CUDA allows only 65,535 programs along the others.
    grid = (triton.cdiv(kept.numel(), BLOCK) * triton.cdiv(n_masks, ROWS),)
    with torch.cuda.device_of(out):
        render_kernel[grid](
            out, masks, kept, hidden, feature, n_masks, n_features, kept.numel(), len(feature), BLOCK=BLOCK, ROWS=ROWS
        )
