"""What the masker of strings and the masker of token ids have in common."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.explanation import Span, Text
from gpuxai.core.features import Features, Geometry, UniformSizes, distinct_pairs, usual_budget
from gpuxai.core.masker import Description, DeviceMasker
from gpuxai.maskers.text.words import Offsets, Split, Splitter, splitter_name


class WordOrder(Geometry):
    """Two features are neighbours if their spans follow each other anywhere in the text."""

    def __init__(self, spans: tuple[Span, ...]) -> None:
        self._spans = spans

    @functools.cached_property
    def neighbour_pairs(self) -> Tensor:
        features = torch.tensor([span.feature for span in self._spans])
        # In a bag of words, a feature can follow itself, and a pair can occur many times.
        return distinct_pairs(torch.stack([features[:-1], features[1:]], 1))


@dataclass(frozen=True, kw_only=True, eq=False)
class TextMasker(DeviceMasker):
    """A text that has been cut into features."""

    text: str  # all of it, whether or not the model reads all
    read: Offsets  # the part that the model reads
    split: Split
    masking: dict[str, Any]  # the options, for the explanation's record
    n_end_tokens: int = 0  # in each of its rows, counting any that are written in the text

    @functools.cached_property
    def features(self) -> Features:
        return self._features(default_budget=usual_budget(len(self.split.names)), cheap=False)

    def _features(self, *, default_budget: int, cheap: bool) -> Features:
        return Features(
            count=len(self.split.names),
            default_budget=default_budget,
            cheap=cheap,
            geometry=WordOrder(self.split.spans),
            neighbourhood=UniformSizes(),
        )

    @property
    def batch_key(self) -> object:
        """Texts share batches if their lengths are within a factor of two, so that one batch size suits them all.

        They must also have equally many end tokens, as the classifiers of BART and T5 refuse any other batch.
        """
        return self.shape[0].bit_length(), self.n_end_tokens

    def describe(self) -> Description:
        explained = Text(self.text, self.split.spans, self.read)
        return Description(feature_names=self.split.names, masking=self.masking, input=explained)


def masking_record(splitter: Splitter, mask_token: str | None, max_length: int | None) -> dict[str, Any]:
    """The options as an explanation's record and a run's settings hold them."""
    fill = "delete" if mask_token is None else mask_token
    return {"features": splitter_name(splitter), "fill": fill, "max_length": max_length}
