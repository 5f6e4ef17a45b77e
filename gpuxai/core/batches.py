"""The batches that are not simply the model's one argument. A masker makes them, and an adapter hands them over."""

from dataclasses import dataclass

from torch import Tensor


class TokenIds(dict[str, Tensor]):
    """Tokenised texts, given to the model by keyword: `input_ids`, `attention_mask` and any others, `[B, L]` each."""


@dataclass(frozen=True)
class PatchBatch:
    """Whole images for a vision transformer, and the patch tokens that it is to keep of each."""

    images: Tensor  # [B, C, H, W]
    keep: Tensor  # [B, patches] bool
    most_kept: int  # the most patches that any row keeps
