"""Hiding the words of a text, for a function of strings."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.game import Format, Masker, Rows
from gpuxai.maskers.text.words import Split, joins_a_word


@dataclass(frozen=True)
class TextMasker(Masker):
    """What the two ways of hiding words have in common."""

    split: Split

    @property
    def n_features(self) -> int:
        return len(self.split.names)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def law(self) -> Literal["sizes"]:
        return "sizes"

    @property
    def kind(self) -> Hashable:
        return self.shape[0].bit_length()  # texts of like length, so that one batch size suits them all

    def neighbours(self) -> Tensor:
        owners = torch.tensor([span.feature for span in self.split.spans])
        pairs = torch.stack([owners[:-1], owners[1:]], 1).sort(1).values
        return pairs[pairs[:, 0] != pairs[:, 1]].unique(dim=0) if len(pairs) else pairs


@dataclass(frozen=True)
class StringMasker(TextMasker):
    text: str
    stand_in: str | None  # for a hidden word; None deletes it
    tidy: bool  # a deleted word takes its space along, and never lets its neighbours run together
    words_per_batch: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.split.spans),)

    @property
    def cheap(self) -> bool:
        return True

    @property
    def default_budget(self) -> int:
        return max(2048, 20 * self.n_features)

    def batch_size(self, device: torch.device) -> int:
        return max(1, self.words_per_batch // self.shape[0])

    def order(self, masks: Tensor) -> Tensor | None:
        """The longest first, since a function that pads its batch then pads little."""
        if self.stand_in is not None:
            return None
        return torch.from_numpy((~masks.numpy()[:, self._owners]).sum(1).argsort(kind="stable"))

    @functools.cached_property
    def _owners(self) -> Any:
        return np.array([span.feature for span in self.split.spans])

    @functools.cached_property
    def _forms(self) -> Any:
        """Each span with what precedes it, `[4, spans]`: hidden, kept, kept after a deletion, and kept first."""
        forms, end = [], 0
        for start, stop, _ in self.split.spans:
            gap, piece, end = self.text[end:start], self.text[start:stop], stop
            if self.stand_in is not None:
                spaced = self.tidy and joins_a_word(self.stand_in)  # or it would become part of the word beside it
                before = " " * (spaced and not gap and start > 0)
                after = " " * (spaced and stop < len(self.text) and joins_a_word(self.text[stop]))
                forms.append([gap + before + self.stand_in + after, *[gap + piece] * 3])
            elif not self.tidy or gap not in ("", " "):
                forms.append([gap, *[gap + piece] * 3])
            else:
                apart = " " + piece if gap or joins_a_word(piece) else piece
                forms.append(["", gap + piece, apart, piece if forms else gap + piece])
        return np.array(forms, object).T

    def renderer(self, format: Format) -> Callable[[Rows], list[str]]:
        tail, places = self.text[self.split.spans[-1].stop :], np.arange(len(self._owners))

        def render(rows: Rows) -> list[str]:
            kept = rows.on_host.numpy()[:, self._owners]
            form = kept.astype(np.intp)
            form[:, 1:] += kept[:, 1:] & ~kept[:, :-1]
            form[np.arange(len(kept)), kept.argmax(1)] = 3 * kept.any(1)
            return ["".join(pieces) + tail for pieces in self._forms[form, places].tolist()]

        return render

    def join(self, parts: Sequence[list[str]]) -> list[str]:
        return [text for part in parts for text in part]
