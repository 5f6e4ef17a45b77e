"""The batches that are not simply the model's one argument. A masker makes them, and an adapter hands them over."""

from dataclasses import dataclass

from torch import Tensor


class TokenIds(dict[str, Tensor]):
    """Tokenised texts, given to the model by keyword: `input_ids`, `attention_mask` and any others, `[B, L]` each."""

    def without_padding(self) -> list[tuple["TokenIds", int]]:
        """The batch cut into runs of rows of one length, each with its number of rows."""
        attention_mask = self["attention_mask"]
        _, counts = attention_mask.sum(1).unique_consecutive(return_counts=True)
        pieces = []
        start = 0
        for count in counts.tolist():
            is_text = attention_mask[start] > 0
            rows = slice(start, start + count)
            pieces.append((TokenIds({keyword: ids[rows][:, is_text] for keyword, ids in self.items()}), count))
            start += count
        return pieces


@dataclass(frozen=True)
class PatchBatch:
    """Whole images for a vision transformer, and the patch tokens that it is to keep of each."""

    images: Tensor  # [B, C, H, W]
    keep: Tensor  # [B, patches] bool
    most_kept: int  # the most patches that any row keeps
