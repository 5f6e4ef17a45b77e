"""Checks of the Triton kernel. Run as a program, because the interpreter must be chosen before Triton loads."""

import itertools
import sys

import torch

from gpuxai_kernels.render import _INTEGERS, torch_renderer, triton_renderer

# The planes, lines, repeats and length of a line; then the features and masks.
SHAPES = [((1, 1, 1, 1), 1, 1), ((3, 5, 2, 7), 5, 9), ((1, 1, 1, 1025), 1, 8), ((2, 10, 3, 50), 300, 17)]


def case(shape, n_features, n_masks, dtype, device):
    kept, hidden = (torch.randn(2, *shape, device=device).mul(3).exp() % 200).to(dtype)
    feature = torch.randint(n_features, (shape[1], shape[3]), device=device)
    masks = torch.rand(n_masks, n_features, device=device) < 0.5
    return kept, hidden, feature, masks


def values(device="cpu"):
    """Both versions equal `where`, and the kernel writes nothing around its output."""
    from gpuxai_kernels.render_triton import launch

    for shape, dtype in itertools.product(
        SHAPES, [torch.uint8, torch.bfloat16, torch.float16, torch.float32, torch.float64]
    ):
        kept, hidden, feature, masks = case(*shape, dtype, device)
        expected = torch.where(masks[:, None, feature[:, None]], kept, hidden)
        for version in (torch_renderer, triton_renderer):
            assert torch.equal(version(kept, hidden, feature)(masks), expected), (version, shape, dtype)
        kept, hidden = (tensor.view(_INTEGERS[dtype.itemsize]) for tensor in (kept, hidden))
        guarded = torch.full((len(masks) + 32, *kept.shape), 77, dtype=kept.dtype, device=device)
        launch(
            guarded[16:-16],
            masks.view(torch.uint8),
            kept,
            hidden,
            feature[:, None].expand(kept.shape[1:]).flatten().int(),
        )
        assert (guarded[:16] == 77).all()
        assert (guarded[-16:] == 77).all()


def compiles():
    """For Ampere and Hopper, also with the integers that Triton turns into constants when they are 1."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from gpuxai_kernels.render_triton import BLOCK, ROWS, render_kernel

    integers = ["n_masks", "n_features", "n_elements", "plane_size"]
    for capability, (bits, ones) in itertools.product([80, 90], [("i16", []), ("i32", integers), ("i8", integers[:2])]):
        constants = {"BLOCK": BLOCK, "ROWS": ROWS} | dict.fromkeys(ones, 1)
        signature = {"out": f"*{bits}", "masks": "*u8", "kept": f"*{bits}", "hidden": f"*{bits}", "feature": "*i32"}
        signature |= dict.fromkeys(integers, "i32") | dict.fromkeys(constants, "constexpr")
        kernel = triton.compile(
            ASTSource(render_kernel, signature, constants), target=GPUTarget("cuda", capability, 32)
        )
        assert kernel.asm["cubin"]
        assert "st.global" in kernel.asm["ptx"]


if __name__ == "__main__":
    {"values": values, "compiles": compiles}[sys.argv[1]]()
