"""Checking that a model's scores are head(mean(feature map)), and finding what its head reads.

Three masks run again, each with its pooled vector replaced by that of the mask before. If each then gets the scores of
the mask before, nothing reaches the scores but through the pooling. The same pass gives the head's gradients.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.evaluator import N_ENDS
from gpuxai.engine import cost
from gpuxai.engine.batches import Batcher, Runner
from gpuxai.engine.map_reader import Cells, MapReader
from gpuxai.engine.pooling import PoolingWatcher
from gpuxai.engine.probe import Probe
from gpuxai.engine.shadows import Shadows

_MOST_TARGETS = 32  # the fit's time grows with each, and past this many it outweighs the calls that it saves
_N_RANDOM_DIRECTIONS = 40  # they show which regions a position sees, whatever the classes
_MOST_MISMATCH = 0.05  # of the gap between two masks' scores; it leaves room for 16-bit rounding
_ROUNDING = 1e-5  # of the scores themselves, for an input on which no mask changes them


def with_feature_map(probe: Probe, n_poolings: int, runner: Runner, batcher: Batcher) -> Probe:
    """The probe with a reader of the model's last feature map, if the check passes.

    Args:
        n_poolings: how many a forward pass has. The last is the head's.
    """
    game = probe.game
    if len(probe.masks) == N_ENDS or game.n_targets > _MOST_TARGETS:
        return probe
    features = game.features
    if features.cheap or features.backgrounds.count > 1 or features.is_enumerated_by(probe.budget):
        return probe

    rows = [len(probe.masks) - 1, 0, 1]  # most kept, all kept and none kept
    columns = _columns_to_learn(probe)
    swap = _SwappedPooling(n_poolings, runner, columns)
    probe = replace(probe, n_evals=probe.n_evals + len(rows))
    try:
        with cost.uncompiled():
            (scores,) = batcher.scores(replace(runner, forward=swap.forward), [probe.masker], [probe.masks[rows]])
    except Exception:  # the model ran as given a moment ago, so whatever failed is the swap's fault
        return probe

    unswapped = columns(probe.scores[rows])
    mismatch = (columns(scores)[1:] - unswapped[:-1]).norm()
    gradients = torch.cat(swap.gradients)[1:].mean(0)  # [C, columns], with most kept and with all kept
    is_confirmed = mismatch <= _MOST_MISMATCH * unswapped.diff(dim=0).norm() + _ROUNDING * unswapped.norm()
    if swap.cells is None or not (is_confirmed & gradients.isfinite().all()):
        return probe

    random = np.random.default_rng(0).standard_normal((len(gradients), _N_RANDOM_DIRECTIONS), np.float32)
    directions = torch.cat([gradients, torch.from_numpy(random).to(gradients.device)], 1)
    end_maps = torch.cat(swap.cell_shares)[1:] @ directions
    game = replace(game, features=replace(features, has_feature_map=True), end_maps=end_maps)
    return replace(probe, game=game, map_reader=MapReader(swap.cells, directions, n_poolings))


def _columns_to_learn(probe: Probe) -> Callable[[Tensor], Tensor]:
    """From scores to the "logits" output less its first column; or to the targets' outputs, if it has no columns."""
    read_logits = probe.logit_reader()
    if read_logits(probe.scores).shape[1] == 0:
        return probe.readout

    def margins(scores: Tensor) -> Tensor:
        logits = read_logits(scores)
        return logits - logits[:, :1]

    return margins


class _SwappedPooling(PoolingWatcher):
    """Gives each row the pooled vector of the row before, and follows it to the scores for their gradients.

    Attributes:
        cell_shares: for each batch, its rows' own maps, `[B, cells, C]`.
        gradients: for each batch, those of the columns in the vectors that its rows were given, `[B, C, columns]`.
    """

    def __init__(self, n_poolings: int, runner: Runner, columns: Callable[[Tensor], Tensor]) -> None:
        super().__init__(n_poolings)
        self.cells: Cells | None = None
        self.cell_shares: list[Tensor] = []
        self.gradients: list[Tensor] = []
        self._runner = runner
        self._columns = columns
        self._previous_row: Tensor | None = None
        self._shadows: Shadows | None = None  # from this batch's pooling on

    def forward(self, batch: Any, n_rows: int) -> Tensor:
        self._shadows = None
        with self:
            scores = self._runner.forward(batch, n_rows)
        if self._shadows is None or len(self.of_head[0].input) != n_rows:
            raise ValueError("The model did not pool as it did before.")

        tracked = self._shadows.of(scores)
        torch.testing.assert_close(tracked.reshape(scores.shape).to(scores), scores)
        with torch.enable_grad():
            sums = self._columns(tracked.reshape(scores.shape).to(self._runner.format.device)).sum(0)
        one_hot = torch.eye(len(sums), dtype=sums.dtype, device=sums.device)
        (gradients,) = torch.autograd.grad(sums, self._shadows.leaf, one_hot, is_grads_batched=True)

        self.cells = Cells.of(self.of_head[0])
        self.cell_shares.append(self.cells.shares(self.of_head[0]).to(sums.device))
        self.gradients.append(gradients.flatten(2).permute(1, 2, 0).to(sums.device, torch.float32))
        return scores

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._shadows is not None:
            return self._shadows.call(func, args, kwargs or {})
        result = super().__torch_function__(func, types, args, kwargs)
        if not self.of_head:
            return result
        before = result[:1] if self._previous_row is None else self._previous_row
        self._previous_row = result[-1:]
        swapped = torch.cat([before, result[:-1]])
        self._shadows = Shadows(swapped)
        return swapped
