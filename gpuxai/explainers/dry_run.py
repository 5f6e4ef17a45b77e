"""Trying a user's method on a made-up game, so that a mistake in it costs no model call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.evaluator import Evaluator, Game, OutputName, Outputs
from gpuxai.core.features import Backgrounds, Features
from gpuxai.core.method import BatchedMethod, SamplingOptions
from gpuxai.core.targets import listed
from gpuxai.engine.probe import Query
from gpuxai.explainers.request import Request


class _MadeUpGame(Evaluator):
    """A logistic regression on the masks, with a real input's features and number of targets."""

    def __init__(self, features: Features, n_targets: int) -> None:
        weights = np.random.default_rng(0).uniform(0.5, 1.5, (features.count, n_targets))
        self._weights = torch.from_numpy(weights / weights.sum(0))
        ends = self._outputs(torch.tensor([[True], [False]]).expand(2, features.count))
        features = replace(features, backgrounds=Backgrounds())
        self.games = [
            Game(features=features, targets=tuple(range(n_targets)), ends=ends, spread=ends.std(0), cheap=True)
        ]

    def _outputs(self, masks: Tensor) -> Tensor:
        """From about 0.1 with none kept to about 0.9 with all."""
        kept_shares = [block.double() @ self._weights for block in masks.split(4096)]
        return (4 * torch.cat(kept_shares) - 2).sigmoid()

    def evaluate(
        self,
        masks: Mapping[int, Tensor],
        *,
        outputs: Sequence[OutputName] = ("values",),
        backgrounds: Mapping[int, Tensor] | None = None,
    ) -> dict[int, Outputs]:
        values = self._outputs(masks[0])
        return {0: {"values": values, "logits": values[:, :0]}}


def dry_run(request: Request, query: Query) -> None:
    """Raise what the method would raise on this input, whatever the model's outputs. Built-in methods need no trial."""
    method = request.method
    if isinstance(method, BatchedMethod):
        return
    game = _MadeUpGame(query.masker.features, max(1, len(listed(query.target))))
    try:
        with torch.random.fork_rng(devices=[]):  # the trial must not move the user's generator
            method.attribute_many(game, SamplingOptions([query.budget], None, request.seed))
    except Exception as error:
        error.add_note(f"gpuxai was trying {type(method).__name__} on a made-up game, and has not called the model.")
        raise
