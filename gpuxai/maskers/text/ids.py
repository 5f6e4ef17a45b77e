"""Hiding the words of a text that was tokenised once, by changing its ids on the device."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.core.batches import TokenIds
from gpuxai.core.masker import Format, Rows
from gpuxai.maskers.text.base import TextMasker

_TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 65_536}
_MASKS_PER_BLOCK = 4096  # masks are counted as floats, so many at a time, which bounds the memory of that copy

# Where these are among a masker's `keywords`.
_INPUT_IDS = 0
_ATTENTION_MASK = 1


@dataclass(frozen=True, kw_only=True, eq=False)
class IdMasker(TextMasker):
    """Renders masks as the model's K keyword arguments, for a text of L tokens.

    The K arguments are stacked, so that one operation moves or pads them all. A rendered part is `[B, K, length]`,
    and only `join` takes it apart.
    """

    pads_rows = True

    keywords: tuple[str, ...]  # "input_ids", "attention_mask", and "token_type_ids" if the model needs it
    encoding: Tensor  # [K, L]: the tokenizer's output under each keyword
    token_features: Tensor  # [L]: each token's feature, or D for one that is never hidden
    mask_token_id: int | None  # what a hidden token becomes; None deletes it
    pad_token_id: int
    pads_left: bool
    fixed_length: bool  # pad every row to L, as a compiled model needs

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.token_features),)

    @property
    def batch_key(self) -> object:
        """Under a mask token, a text's rows have one length. Sharing batches would add padding that no probe met."""
        if self.mask_token_id is None:
            return super().batch_key
        return self.shape[0], self.n_end_tokens

    def batch_size(self, device: torch.device) -> int:
        return max(1, _TOKENS_PER_BATCH[device.type] // len(self.token_features))

    def order(self, masks: Tensor) -> Tensor | None:
        """The longest first. Each batch is cut to its longest row, and then holds little padding."""
        if self.mask_token_id is not None:
            return None
        return self._kept_lengths(masks).argsort(descending=True, stable=True)

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        encoding = self.encoding.to(format.device)
        token_features = self.token_features.to(format.device)
        padding = self._padding(format.device)

        def render(rows: Rows) -> Tensor:
            always_kept = rows.masks.new_ones((len(rows.masks), 1))
            kept = torch.cat([rows.masks, always_kept], 1)[:, token_features]  # [B, L]
            if self.mask_token_id is None:
                return self._delete(encoding, kept, padding, self._batch_length(rows.host_masks))
            batch = encoding.repeat(len(kept), 1, 1)
            batch[:, _INPUT_IDS].masked_fill_(~kept, self.mask_token_id)
            return batch

        return render

    def join(self, parts: Sequence[Tensor]) -> TokenIds:
        batch = parts[0] if len(parts) == 1 else self._pad_together(parts)
        return TokenIds({keyword: batch[:, index].contiguous() for index, keyword in enumerate(self.keywords)})

    def _delete(self, encoding: Tensor, kept: Tensor, padding: Tensor, length: int) -> Tensor:
        """Each row's kept tokens, moved together and padded to `length`: `[B, K, length]`."""
        # A stable sort moves the kept tokens to one end in their order, and needs no synchronisation with the host.
        positions = kept.view(torch.uint8).argsort(dim=1, descending=not self.pads_left, stable=True)
        if self.pads_left:
            positions = positions[:, -length:]
            filled_end = -1
        else:
            positions = positions[:, :length]
            filled_end = 0
        tokens = encoding[:, positions].transpose(0, 1)
        is_kept = kept.gather(1, positions)
        batch = torch.where(is_kept[:, None], tokens, padding)
        # Without special tokens a row can be empty. The model then attends to one token of padding.
        batch[:, _ATTENTION_MASK, filled_end] = 1
        return batch

    def _pad_together(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate parts of different lengths."""
        length = max(part.shape[2] for part in parts)
        row_counts = [len(part) for part in parts]
        batch = self._padding(parts[0].device).repeat(sum(row_counts), 1, length)
        for rows, part in zip(batch.split(row_counts), parts, strict=True):
            start = length - part.shape[2] if self.pads_left else 0
            rows.narrow(2, start, part.shape[2]).copy_(part)
        return batch

    def _padding(self, device: torch.device) -> Tensor:
        """One token of padding, `[K, 1]`: the pad token's id, and zero under the other keywords."""
        holds_ids = torch.arange(len(self.keywords), device=device) == _INPUT_IDS
        return holds_ids[:, None] * self.pad_token_id

    def _batch_length(self, host_masks: Tensor) -> int:
        if self.fixed_length:
            return len(self.token_features)
        return max(1, int(self._kept_lengths(host_masks).max()))

    def _kept_lengths(self, host_masks: Tensor) -> Tensor:
        """How many tokens each mask keeps, `[M]`."""
        by_feature, never_hidden = self._token_counts[:-1], self._token_counts[-1]
        blocks = host_masks.split(_MASKS_PER_BLOCK)
        return torch.cat([block.float() @ by_feature for block in blocks]) + never_hidden

    @functools.cached_property
    def _token_counts(self) -> Tensor:
        """The number of tokens in each feature, and last, of those that are never hidden: `[D + 1]`."""
        return self.token_features.bincount(minlength=len(self.split.names) + 1).float()
