"""Hiding the words of a text that was tokenised once, by changing its ids on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gpuxai.core.game import Format, Rows
from gpuxai.maskers.text.strings import TextMasker
from gpuxai.maskers.text.words import Splitter, as_features, find_spans, fit_to_tokens, token_spans

_TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 65_536}


class IdReader(nn.Module):
    """Calls a model on a batch `[B, planes, L]` with each plane under its own keyword.

    `reduce` takes what the model returns and the number of rows. It cannot tell padding from text, and may read the
    last place, so with it each length is run apart.
    """

    def __init__(
        self, model: Callable[..., Any], keywords: Sequence[str], reduce: Callable[[Any, int], Tensor] | None
    ) -> None:
        super().__init__()
        self.model, self.keywords, self.reduce = model, tuple(keywords), reduce
        self.training = not isinstance(model, nn.Module)  # a function hides its mode, which is then probed

    def train(self, mode: bool = True) -> "IdReader":
        return super().train(mode) if isinstance(self.model, nn.Module) else self

    def _call(self, batch: Tensor) -> Any:
        return self.model(**{keyword: batch[:, plane].contiguous() for plane, keyword in enumerate(self.keywords)})

    def forward(self, batch: Tensor) -> Any:
        if self.reduce is None:
            return self._call(batch)
        runs = batch.split(batch[:, 1].sum(1).unique_consecutive(return_counts=True)[1].tolist())
        return torch.cat([self.reduce(self._call(rows[:, :, rows[0, 1] > 0]), len(rows)) for rows in runs])


@dataclass(frozen=True)
class IdMasker(TextMasker):
    planes: Tensor  # [planes, L]: the ids, the attention mask, and any token types
    owners: Tensor  # [L]: each token's feature, or D for one that always stays
    stand_in: int | None  # for a hidden token; None deletes it
    padding: int
    pads_left: bool
    fixed_length: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.planes.shape[1],)

    def batch_size(self, device: torch.device) -> int:
        return max(1, _TOKENS_PER_BATCH[device.type] // self.shape[0])

    def _lengths(self, masks: Tensor) -> Tensor:
        counts = self.owners.bincount(minlength=self.n_features + 1).float()
        return torch.cat([block.float() @ counts[:-1] for block in masks.split(4096)]) + counts[-1]

    def order(self, masks: Tensor) -> Tensor | None:
        """The longest first, so that each batch is cut to its longest row, and holds little padding."""
        return self._lengths(masks).argsort(descending=True, stable=True) if self.stand_in is None else None

    def _blank(self, device: torch.device) -> Tensor:
        return (torch.arange(len(self.planes), device=device) == 0)[:, None] * self.padding

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        planes, owners, blank = self.planes.to(format.device), self.owners.to(format.device), self._blank(format.device)

        def render(rows: Rows) -> Tensor:
            kept = torch.cat([rows.masks, rows.masks.new_ones((len(rows.masks), 1))], 1)[:, owners]
            if self.stand_in is not None:
                batch = planes.repeat(len(kept), 1, 1)
                batch[:, 0].masked_fill_(~kept, self.stand_in)
                return batch
            width = len(owners) if self.fixed_length else max(1, int(self._lengths(rows.on_host).max()))
            places = kept.view(torch.uint8).argsort(dim=1, descending=not self.pads_left, stable=True)
            places = places[:, -width:] if self.pads_left else places[:, :width]
            batch = torch.where(kept.gather(1, places)[:, None], planes[:, places].transpose(0, 1), blank)
            batch[:, 1, -self.pads_left] = 1  # without special tokens a row may be empty, and is then one of padding
            return batch

        return render

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        width = max(part.shape[2] for part in parts)
        batch = self._blank(parts[0].device).repeat(sum(map(len, parts)), 1, width)
        for rows, part in zip(batch.split([len(part) for part in parts]), parts, strict=True):
            rows.narrow(2, width - part.shape[2] if self.pads_left else 0, part.shape[2]).copy_(part)
        return batch


class Tokenising:
    """A Hugging Face tokenizer, set to cut a text to what its model reads."""

    def __init__(self, tokenizer: Any, model: Any, max_length: int | None, mask_token: str | None) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise TypeError(
                "The tokenizer must be one of Hugging Face's fast ones, which give each token's offsets. With any "
                "other, give a function from a list of strings to scores as the model, and no tokenizer."
            )
        self._tokenizer, config = tokenizer, getattr(model, "config", None)
        positions = getattr(config, "max_position_embeddings", None) or 0
        for name, part in model.named_modules() if isinstance(model, nn.Module) else ():
            if name.endswith("position_embeddings") and getattr(part, "padding_idx", None) is not None:
                positions -= part.padding_idx + 1  # as in RoBERTa, positions start after the padding's
        self.max_length = min(n for n in (max_length or 0, tokenizer.model_max_length, positions, 1 << 30) if n > 0)
        self.keywords = ["input_ids", "attention_mask"]
        if "token_type_ids" in tokenizer.model_input_names and getattr(config, "model_type", "") == "xlnet":
            self.keywords.append("token_type_ids")  # other models give a single text type 0 throughout
        paddings = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        self._padding = next(one for one in paddings if one is not None)
        self._pads_left = getattr(config, "summary_type", None) == "last"  # it reads the last place, padding or not
        self._stand_in = None if mask_token is None else tokenizer.get_vocab().get(mask_token)
        if mask_token is not None and self._stand_in is None:
            raise ValueError(f"mask_token {mask_token!r} is not one token of this tokenizer. Choose one that is.")

    def read(self, text: str, splitter: Splitter, fixed_length: bool) -> tuple[IdMasker, tuple[int, int]]:
        """The masker, and the part of the text that the model reads."""
        options = {"return_offsets_mapping": True, "return_special_tokens_mask": True, "return_attention_mask": True}
        encoded = self._tokenizer(text, truncation=True, max_length=self.max_length, **options)
        marked = zip(encoded["offset_mapping"], encoded["special_tokens_mask"], strict=True)
        tokens = [(0, 0) if special else tuple(offsets) for offsets, special in marked]
        real = [span for span in tokens if span[0] < span[1]] or [(0, 0)]
        start, stop = 0, len(text)
        if len(tokens) == self.max_length:
            start, stop = (real[0][0], stop) if self._tokenizer.truncation_side == "left" else (0, real[-1][1])
            stop = stop if text[stop:].strip() else len(text)
        if splitter == "tokens":
            spans = token_spans(text, tokens)
        else:
            spans = [(start + first, start + last) for first, last in find_spans(text[start:stop], splitter)]
        spans, places = fit_to_tokens(spans, tokens)
        split = as_features(text, spans, splitter == "bag")
        masker = IdMasker(
            split=split,
            planes=torch.tensor([encoded[keyword] for keyword in self.keywords]),
            owners=torch.tensor([len(split.names) if place < 0 else split.spans[place].feature for place in places]),
            stand_in=self._stand_in,
            padding=self._padding,
            pads_left=self._pads_left,
            fixed_length=fixed_length,
        )
        return masker, (start, stop)
