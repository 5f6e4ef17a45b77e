"""Fused tensor operations: for each, a Triton kernel, its PyTorch version, and the switch between them."""

from gpuxai_kernels.render import Renderer, make_renderer

__all__ = ["Renderer", "make_renderer"]
