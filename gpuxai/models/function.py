"""A plain function, of which nothing is known but what it returns. The other adapters extend this one."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from gpuxai.core.batches import TokenIds
from gpuxai.core.model import Autocast, ModelAdapter, Output, ScoreKind, both_classes
from gpuxai.models.scores import to_scores
from gpuxai.models.vision_transformer import find_token_layers


class FunctionModel(ModelAdapter):
    def __init__(self, given: Any, function: Callable[..., Any], output: Output) -> None:
        self.given = given
        self.function = function
        self.output = output

    @property
    def function_name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def units(self) -> str:
        if callable(self.output):
            name: str = getattr(self.output, "__name__", type(self.output).__name__)
            return name.replace("<lambda>", "custom")
        if self.output == "softmax" or (self.output == "raw" and self.known_kind is ScoreKind.PROBABILITIES):
            return "probability"
        return self.output

    def patch_size(self) -> tuple[int, int]:
        return find_token_layers(self.function).patch_size

    @contextmanager
    def eval_no_grad(self, device: torch.device) -> Iterator[None]:
        # Tensors made in torch's own inference mode could not be used by the gradient methods or the surrogate.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield

    def with_both_classes(self, kind: ScoreKind) -> Self:
        adapter = copy.copy(self)
        adapter.one_column_kind = kind
        return adapter

    def scores(self, function: Callable[..., Any], batch: Any, n_rows: int, autocast: Autocast) -> Tensor:
        scores = self._own_scores(function, batch, n_rows, autocast)
        return scores if self.one_column_kind is None else both_classes(scores, self.one_column_kind)

    def _own_scores(self, function: Callable[..., Any], batch: Any, n_rows: int, autocast: Autocast) -> Tensor:
        if isinstance(batch, TokenIds) and callable(self.output):
            # The user's function cannot tell padding from text, and may read the last position.
            with autocast():
                picked = [(self.output(self.call(function, rows)), count) for rows, count in batch.without_padding()]
            return torch.cat([to_scores(returned, count) for returned, count in picked])
        with autocast():
            returned = self.call(function, batch)
        picked = self.output(returned) if callable(self.output) else self.pick_scores(returned)
        return to_scores(picked, n_rows)

    def call(self, function: Callable[..., Any], batch: Any) -> Any:
        """Hand a batch to the model: token ids by keyword, and anything else as its one argument."""
        if isinstance(batch, TokenIds):
            return function(**batch)
        return function(batch)

    def pick_scores(self, returned: Any) -> Any:
        """What is explained of what the model returned, unless the user's `output` function says."""
        return returned
