"""A plain function, of which nothing is known but what it returns. The other adapters extend this one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.batches import TokenIds
from gpuxai.core.model import Autocast, ModelAdapter, Output, ScoreKind
from gpuxai.models.scores import in_unit_range, rows_sum_to_one, to_scores
from gpuxai.models.vision_transformer import find_token_layers

_EXACT_SUM = 1e-3  # rows that sum to 1 this closely are probabilities, even if a linear layer gave them


class FunctionModel(ModelAdapter):
    def __init__(self, given: Any, function: Callable[..., Any], output: Output) -> None:
        self.given = given
        self.function = function
        self.output = output
        self.gives_logits = output == "softmax"  # known, and so not to be judged by the scores' range
        self.gives_probabilities = self.function_name == "predict_proba"

    @property
    def function_name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def units(self) -> str:
        if callable(self.output):
            name: str = getattr(self.output, "__name__", type(self.output).__name__)
            return name.replace("<lambda>", "custom")
        if self.output == "softmax" or (self.output == "raw" and self.gives_probabilities):
            return "probability"
        return self.output

    def patch_size(self) -> tuple[int, int]:
        return find_token_layers(self.function).patch_size

    @contextmanager
    def eval_no_grad(self, device: torch.device) -> Iterator[None]:
        # Tensors made in torch's own inference mode could not be used by the gradient methods or the surrogate.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield

    def scores(self, function: Callable[..., Any], batch: Any, n_rows: int, autocast: Autocast) -> Tensor:
        if isinstance(batch, TokenIds) and callable(self.output):
            # The user's function cannot tell padding from text, and may read the last position.
            with autocast():
                picked = [(self.output(self.call(function, rows)), count) for rows, count in _without_padding(batch)]
            return torch.cat([to_scores(returned, count) for returned, count in picked])
        with autocast():
            returned = self.call(function, batch)
        return to_scores(self.pick_scores(returned), n_rows)

    def call(self, function: Callable[..., Any], batch: Any) -> Any:
        """Hand a batch to the model: token ids by keyword, and anything else as its one argument."""
        if isinstance(batch, TokenIds):
            return function(**batch)
        return function(batch)

    def pick_scores(self, returned: Any) -> Any:
        """The part of what the model returned that is explained."""
        return self.output(returned) if callable(self.output) else returned

    def score_kind(self, scores: Tensor, output: str, from_linear_layer: bool) -> ScoreKind:
        if output == "raw" and scores.shape[1] == 1 and not scores.is_floating_point():
            return ScoreKind.LABELS
        # This matters only where a softmax or sigmoid is asked for. Raw scores are judged by their range alone.
        if output != "raw" and self._are_known_logits(scores, from_linear_layer):
            return ScoreKind.LOGITS
        if not in_unit_range(scores):
            return ScoreKind.LOGITS

        sum_to_one = rows_sum_to_one(scores)
        could_be_logits = output == "sigmoid" or (scores.shape[1] > 1 and not sum_to_one)
        if output != "raw" and could_be_logits:
            warnings.warn(
                "The model's scores lie from 0 to 1, so they are explained as the probabilities that they seem to be. "
                "Say so with output='raw'; or if they are logits, pass output='softmax' or output=torch.sigmoid.",
                stacklevel=2,
            )
        return ScoreKind.PROBABILITIES if sum_to_one else ScoreKind.INDEPENDENT_PROBABILITIES

    def _are_known_logits(self, scores: Tensor, from_linear_layer: bool) -> bool:
        return self.gives_logits or (from_linear_layer and not rows_sum_to_one(scores, _EXACT_SUM))


def _without_padding(batch: TokenIds) -> list[tuple[Any, int]]:
    """The batch cut into runs of rows of one length, each with its number of rows."""
    attention_mask = batch["attention_mask"]
    _, counts = attention_mask.sum(1).unique_consecutive(return_counts=True)
    pieces: list[tuple[Any, int]] = []
    start = 0
    for count in counts.tolist():
        is_text = attention_mask[start] > 0
        rows = slice(start, start + count)
        pieces.append((TokenIds({keyword: ids[rows][:, is_text] for keyword, ids in batch.items()}), count))
        start += count
    return pieces
