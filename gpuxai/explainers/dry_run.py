"""Trying a user's method on a made-up game, so that a mistake in it costs no model call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.evaluator import Evaluator, Game, OutputName, Outputs
from gpuxai.core.features import Backgrounds, Features
from gpuxai.core.method import BatchedMethod, SamplingOptions
from gpuxai.core.random_state import seeded_generator
from gpuxai.core.targets import listed
from gpuxai.engine.probe import Query
from gpuxai.explainers.request import Request

# The outputs with none kept and with all kept. A method may make sense on only one kind of output, so it is tried on
# probabilities, on margins that change their sign, and on log-probabilities, and passes if it works on any.
_OUTPUT_RANGES = ((0.05, 0.95), (-10.0, 10.0), (-10.0, -0.1))
_BLOCK_ROWS = 4096


class _MadeUpGame(Evaluator):
    """An S-shaped function of a weighted sum of the mask, with a real input's features and number of targets."""

    def __init__(self, features: Features, n_targets: int, output_range: tuple[float, float]) -> None:
        self._low, self._high = output_range
        weights = np.random.default_rng(0).uniform(0.5, 1.5, (features.count, n_targets))
        self._weights = torch.from_numpy(weights / weights.sum(0))
        ends = self._outputs(torch.tensor([[True], [False]]).expand(2, features.count))
        features = replace(features, backgrounds=Backgrounds())
        self.games = [
            Game(features=features, targets=tuple(range(n_targets)), ends=ends, spread=ends.std(0), cheap=True)
        ]

    def _outputs(self, masks: Tensor) -> Tensor:
        kept_shares = torch.cat([block.double() @ self._weights for block in masks.split(_BLOCK_ROWS)])
        smoothstep = kept_shares**2 * (3 - 2 * kept_shares)
        return self._low + (self._high - self._low) * smoothstep

    def evaluate(
        self,
        masks: Mapping[int, Tensor],
        *,
        outputs: Sequence[OutputName] = ("values",),
        backgrounds: Mapping[int, Tensor] | None = None,
    ) -> dict[int, Outputs]:
        values = self._outputs(masks[0])
        return {0: {"values": values, "logits": values[:, :0]}}


def _n_targets(query: Query) -> int:
    """As far as it is known without the model. No target at all means the one predicted class."""
    return max(1, len(listed(query.target)))


def dry_run(request: Request, query: Query) -> None:
    """Raise what the method would raise on this input, whatever the model's outputs. Built-in methods need no trial."""
    if isinstance(request.method, BatchedMethod):
        return
    size = (query.masker.features.count, _n_targets(query))
    if size not in request.tried_sizes:
        made_up_values(request, query)
        request.tried_sizes.add(size)


def made_up_values(request: Request, query: Query) -> Tensor:
    """The method's values `[T, D]` on the first made-up game of this input's size that it can attribute."""
    sampling = SamplingOptions([query.budget], None, request.seed)
    errors = []
    for output_range in _OUTPUT_RANGES:
        game = _MadeUpGame(query.masker.features, _n_targets(query), output_range)
        try:
            with seeded_generator():  # the trial must not move the user's generator
                return request.method.attribute_many(game, sampling)[0].values
        except Exception as error:
            errors.append(error)
    name = type(request.method).__name__
    errors[0].add_note(f"gpuxai was trying {name} on a made-up game, before calling the model on this input.")
    raise errors[0]
