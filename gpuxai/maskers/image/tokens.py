"""Hiding the regions of a vision transformer's input by removing their patch tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpuxai.core.game import Format, Rows
from gpuxai.maskers.image.paint import ImageMasker

_PLAIN_TRANSFORMERS = ("vit", "deit", "dinov2", "dinov2_with_registers")


@dataclass(frozen=True)
class TokenBatch:
    images: Tensor  # [B, C, H, W]
    keep: Tensor  # [B, patches] bool
    width: int  # the most patches that any row keeps

    def __len__(self) -> int:
        return len(self.keep)


def to_patches(segments: Tensor, patch: tuple[int, int]) -> Tensor:
    """Each whole patch's most common segment, `[rows, columns]`."""
    return segments.unfold(0, patch[0], patch[0]).unfold(1, patch[1], patch[1]).flatten(2).mode(2).values


def from_patches(patches: Tensor, patch: tuple[int, int], shape: Sequence[int]) -> Tensor:
    """The map by pixel. A margin too narrow for a patch, which the model never reads, goes with the patch beside it."""
    rows, columns = (
        (torch.arange(n) // side).clamp_max(most - 1) for n, side, most in zip(shape, patch, patches.shape, strict=True)
    )
    return patches[rows][:, columns]


@dataclass(frozen=True, kw_only=True)
class TokenMasker(ImageMasker):
    patch: tuple[int, int]
    patches: Tensor  # [patches], each one's feature

    def regrouped(self, segments: Tensor, n_regions: int) -> Self:
        return replace(super().regrouped(segments, n_regions), patches=to_patches(segments, self.patch).flatten())

    def _n_kept(self, masks: Tensor) -> Tensor:
        return (masks * torch.bincount(self.patches, minlength=self.n_features)).sum(1)

    def order(self, masks: Tensor) -> Tensor:
        """Longest first, so that a batch needs little padding and memory runs out at the start if at all."""
        return self._n_kept(masks).argsort(descending=True, stable=True)

    def renderer(self, format: Format) -> Callable[[Rows], TokenBatch]:
        image, patches = self._placed(self.planes, format), self.patches.to(format.device)
        return lambda rows: TokenBatch(
            image.repeat(len(rows.masks), 1, 1, 1), rows.masks[:, patches], int(self._n_kept(rows.on_host).max())
        )

    def join(self, batches: Sequence[TokenBatch]) -> TokenBatch:
        if len(batches) == 1:
            return batches[0]
        images, keep = torch.cat([b.images for b in batches]), torch.cat([b.keep for b in batches])
        return TokenBatch(images, keep, max(batch.width for batch in batches))


class _IgnorePadding(TorchFunctionMode):
    """Masks the padding wherever the model attends, which spares knowing how each model passes a mask down."""

    real: Tensor | None = None  # [B, tokens] bool
    calls = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and self.real is not None:
            kwargs = (
                dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
            )
            if kwargs.get("attn_mask") is not None or kwargs["key"].shape[-2] != self.real.shape[1]:
                raise ValueError(
                    "This model's attention depends on where a token stands, so none can be dropped. Use another fill."
                )
            self.calls += 1
            return func(**(kwargs | {"attn_mask": self.real[:, None, None]}))
        return func(*args, **kwargs)


class TokenDropper(nn.Module):
    """A vision transformer that takes a `TokenBatch`. Tokens are removed after their positions are embedded."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        config = getattr(model, "config", None)
        if any(
            f"{kind.__module__}.{kind.__name__}" == "timm.models.vision_transformer.VisionTransformer"
            for kind in type(model).__mro__
        ):
            self._entry, self._exit, patch = "norm_pre", "norm", getattr(model.patch_embed, "patch_size", None)
            patch = None if hasattr(model.patch_embed, "backbone") else patch  # a hybrid's patches overlap
        elif getattr(config, "model_type", None) in _PLAIN_TRANSFORMERS:
            inner = "" if model.base_model is model else f"{model.base_model_prefix}."
            self._entry, self._exit, patch = f"{inner}embeddings", f"{inner}layernorm", model.config.patch_size
        else:
            patch = None
        if patch is None:
            raise ValueError(
                f"fill='drop' needs timm's VisionTransformer, or Hugging Face's {', '.join(_PLAIN_TRANSFORMERS)}; "
                f"not a {type(model).__name__}. Use another fill."
            )
        self.patch: tuple[int, int] = (patch, patch) if isinstance(patch, int) else (patch[0], patch[1])

    def forward(self, batch: TokenBatch) -> Any:
        n_patches, width, mode = batch.keep.shape[1], max(1, batch.width), _IgnorePadding()
        order = batch.keep.byte().argsort(dim=1, descending=True, stable=True)[:, :width]
        real = batch.keep.gather(1, order)[:, :, None]

        def drop(module: nn.Module, args: Any, tokens: Tensor) -> Tensor:
            n_prefix = tokens.shape[1] - n_patches
            if not 0 <= n_prefix <= 16:
                raise ValueError(f"The model made {tokens.shape[1]} tokens from {n_patches} patches. Use another fill.")
            mode.real = F.pad(real[:, :, 0], (n_prefix, 0), value=True)
            mode.real[:, 0] = True  # with no token at all, attention is undefined; this one is then zeros
            return torch.cat(
                [tokens[:, :n_prefix], tokens[:, n_prefix:].take_along_dim(order[:, :, None], 1) * real], 1
            )

        def level(module: nn.Module, args: Any, tokens: Tensor) -> Tensor:
            # With padding at the real tokens' mean, a head that averages all of them gets the right answer.
            patches = tokens[:, -width:]
            mean = (patches * real).sum(1, keepdim=True) / real.sum(1, keepdim=True).clamp_min(1)
            return torch.cat([tokens[:, :-width], torch.where(real, patches, mean)], 1)

        entry, exit = self.model.get_submodule(self._entry), self.model.get_submodule(self._exit)
        with entry.register_forward_hook(drop), exit.register_forward_hook(level), mode:
            result = self.model(batch.images)
        if not mode.calls:
            raise ValueError("fill='drop' needs fused attention. Load the model with attn_implementation='sdpa'.")
        return result
