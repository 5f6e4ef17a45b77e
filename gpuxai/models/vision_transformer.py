"""Running a vision transformer on only some of its patch tokens, for `fill="drop"`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpuxai.core.batches import PatchBatch
from gpuxai.core.hooks import hook_in_this_thread
from gpuxai.models.origins import full_class_names

_TIMM_CLASS = "timm.models.vision_transformer.VisionTransformer"
_HUGGING_FACE_TYPES = ("vit", "deit", "dinov2", "dinov2_with_registers")
_MOST_PREFIX_TOKENS = 16  # class, distillation and register tokens, which stand before the patches
_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class TokenLayers(NamedTuple):
    """Where a transformer's tokens can be changed."""

    first: nn.Module  # its output has the positions embedded, and has met no attention yet
    last: nn.Module  # its output goes to the head
    patch_size: tuple[int, int]


def find_token_layers(model: Any) -> TokenLayers:
    # A hybrid's patches come from a convolutional backbone, and so overlap.
    if _TIMM_CLASS in full_class_names(model) and not hasattr(model.patch_embed, "backbone"):
        first, last = model.norm_pre, model.norm
        patch = getattr(model.patch_embed, "patch_size", None)
    elif getattr(getattr(model, "config", None), "model_type", None) in _HUGGING_FACE_TYPES:
        first, last = model.base_model.embeddings, model.base_model.layernorm
        patch = model.config.patch_size
    else:
        patch = None
    if patch is None:
        raise ValueError(
            f"fill='drop' needs timm's VisionTransformer, or Hugging Face's {', '.join(_HUGGING_FACE_TYPES)}; "
            f"not a {type(model).__name__}. Use another fill."
        )
    if isinstance(patch, int):
        patch = (patch, patch)
    return TokenLayers(first, last, (patch[0], patch[1]))


def call_on_kept_patches(model: Callable[..., Any], batch: PatchBatch) -> Any:
    """What the model returns when each row has only its kept patch tokens."""
    layers = find_token_layers(model)
    dropping = _TokenDropping(batch)
    with (
        hook_in_this_thread(layers.first, dropping.drop_tokens),
        hook_in_this_thread(layers.last, dropping.fill_padding),
        dropping,
    ):
        returned = model(batch.images)
    if not dropping.masked_attention:
        raise ValueError("fill='drop' needs fused attention. Load the model with attn_implementation='sdpa'.")
    return returned


class _TokenDropping(TorchFunctionMode):
    """One forward pass in which rows keep different numbers of tokens, and the shorter ones are padded.

    As a torch function mode, it masks the padding in every attention call. That spares knowing how each model passes
    a mask down to its layers.
    """

    def __init__(self, batch: PatchBatch) -> None:
        super().__init__()
        self._n_patches = batch.keep.shape[1]
        self._width = max(1, batch.most_kept)
        kept_first = batch.keep.byte().argsort(dim=1, descending=True, stable=True)
        self._patches = kept_first[:, : self._width, None]  # [B, width, 1]
        self._is_kept = batch.keep.gather(1, self._patches[:, :, 0])[:, :, None]  # false where it is padding
        self._attended: Tensor | None = None  # [B, tokens] bool, once tokens have been dropped
        self.masked_attention = False

    def drop_tokens(self, layer: nn.Module, args: Any, tokens: Tensor) -> Tensor:
        n_prefix = tokens.shape[1] - self._n_patches
        if not 0 <= n_prefix <= _MOST_PREFIX_TOKENS:
            raise ValueError(
                f"The model made {tokens.shape[1]} tokens from {self._n_patches} patches. Use another fill."
            )
        self._attended = F.pad(self._is_kept[:, :, 0], (n_prefix, 0), value=True)
        self._attended[:, 0] = True  # attention over no token is undefined, so an empty row attends to one of zeros
        kept = tokens[:, n_prefix:].take_along_dim(self._patches, 1) * self._is_kept
        return torch.cat([tokens[:, :n_prefix], kept], 1)

    def fill_padding(self, layer: nn.Module, args: Any, tokens: Tensor) -> Tensor:
        """Set the padding to the kept tokens' mean, so that a head that averages all tokens gets the right answer."""
        prefix, patches = tokens[:, : -self._width], tokens[:, -self._width :]
        n_kept = self._is_kept.sum(1, keepdim=True).clamp_min(1)
        mean = (patches * self._is_kept).sum(1, keepdim=True) / n_kept
        return torch.cat([prefix, torch.where(self._is_kept, patches, mean)], 1)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention or self._attended is None:
            return func(*args, **kwargs)
        arguments = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
        if arguments.get("attn_mask") is not None or arguments["key"].shape[-2] != self._attended.shape[1]:
            raise ValueError(
                "This model's attention depends on where a token stands, so none can be dropped. Use another fill."
            )
        self.masked_attention = True
        arguments["attn_mask"] = self._attended[:, None, None]
        return func(**arguments)
