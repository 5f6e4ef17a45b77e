"""The surrogate estimator: learn the game from the calls made, and attribute the copy, whose calls are free.

`refine` never waits for the device. docs/estimators.md explains each step, and how its constants were chosen.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.core.evaluator import Game
from gpuxai.estimation.distributions import sample_for
from gpuxai.estimation.evaluated import EvaluatedSample
from gpuxai.estimation.gaussian_process import Data, Process
from gpuxai.estimation.links import Link
from gpuxai.estimation.regression import Design, Fit, Regression, pad
from gpuxai.estimation.sampling import MaskDistribution

MOST_ROWS = 2048  # the factorisation is cubic in these; later rows still correct the result
MOST_FREE_MASKS = 1 << 18
_FREE_SEED = 1 << 40
_BLOCK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 23}
_COVARIANCE_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 24}


@dataclass(frozen=True)
class Refined:
    fit: Fit
    share: Tensor  # [G, T]: the surrogate's part in the result; the plain estimate has the rest
    sound: Tensor  # [G] bool: the factorisation succeeded
    saturated: Tensor  # [G, T] bool

    def fallback(self, index: int, constant: Tensor) -> str | None:
        """Why an input, with these constant targets `[T]`, got the plain estimate; None if it did not."""
        if self.share[index, : len(constant)].any():
            return None
        if constant.all():
            return "the game is constant"
        if self.saturated[index, : len(constant)].all():
            return "the outputs are saturated"
        return "plain regression had less held-out error" if self.sound[index] else "the factorisation failed"


def inputs_at_once(n_rows: int, device: torch.device) -> int:
    """How many inputs to refine together, within a fixed amount of memory."""
    return min(16, max(1, _COVARIANCE_ELEMENTS[device.type] // min(n_rows, MOST_ROWS) ** 2))


def _free_budget(n_rows: int, game: Game) -> int:
    """Masks on which the copy is attributed: enough that their error is small beside that of the real calls."""
    wanted = min(32 * n_rows, MOST_FREE_MASKS, (1 << 26) // game.n_features, (1 << 24) // game.ends.shape[1])
    return max(round(wanted / 16_384) * 16_384, 16_384, 8 * game.n_features)  # in steps, so that samples are shared


class _Copy:
    """The game as learnt from its first rows."""

    def __init__(self, batch: Sequence[EvaluatedSample], design: Design, outputs: Tensor, logits: Tensor) -> None:
        outputs, fitted = outputs[:, :MOST_ROWS], slice(MOST_ROWS)
        self.link = link = Link(batch, outputs, logits[:, fitted], design.real_rows[:, fitted])
        self.process = Process(Data.of([e.game for e in batch], design, link.noise()), *link.guides(), link.columns())
        guesses = link.guesses(self.process.held_out)
        self._mixture = _calibrate(guesses, outputs, design.weights[:, fitted])
        self.held_out = (guesses * self._mixture).sum(3)  # [G, N, T], each from the fit without its pair

    def __call__(self, masks: Tensor) -> Tensor:
        """From `[G, M, D]` to `[G, M, T]`, in blocks whose covariances stay in the cache."""
        n_inputs, n_fitted, n_targets = self.held_out.shape
        step = max(64, _BLOCK_ELEMENTS[masks.device.type] // (n_inputs * n_fitted))
        outputs = self.held_out.new_empty((n_inputs, masks.shape[1], n_targets))
        for start in range(0, masks.shape[1], 16 * step):
            rows = slice(start, start + 16 * step)
            columns = torch.cat([self.process.predict(block) for block in masks[:, rows].split(step, 1)], 1)
            outputs[:, rows] = (self.link.guesses(columns) * self._mixture).sum(3)
        return outputs


def _calibrate(guesses: Tensor, outputs: Tensor, weights: Tensor) -> Tensor:
    """How much of each guess to take, `[G, 1, T, 4]`: all of the first, and a ridge fit of what that misses."""
    root = weights[:, 2:, None, None].sqrt()  # the ends are known, and need no guess
    corrections = (guesses[:, 2:, :, 1:] * root).transpose(1, 2)  # [G, T, N, 3]
    misses = ((outputs - guesses[..., 0])[:, 2:, :, None] * root).transpose(1, 2)
    gram = corrections.mT @ corrections
    gram.diagonal(dim1=2, dim2=3).add_(10 * misses.square().sum(2) / (root > 0).sum(1) + 1e-300)
    amounts = torch.linalg.solve_ex(gram, corrections.mT @ misses).result[..., 0]
    return torch.cat([torch.ones_like(amounts[..., :1]), amounts], 2)[:, None]


def refine(
    distribution: MaskDistribution,
    batch: Sequence[EvaluatedSample],
    regression: Regression,
    plain: Fit,
    outputs: Tensor,
) -> Refined:
    """Improve on the plain fit of `outputs` `[G, M, T]`, given the class logits `[G, M, K]` that came with them."""
    design = regression.design
    games, n_rows = [e.game for e in batch], [e.n_masks for e in batch]
    copy = _Copy(batch, design, outputs, pad([e.logits for e in batch]))
    inside = outputs - copy(design.masks)
    outside = torch.cat([outputs[:, :MOST_ROWS] - copy.held_out, inside[:, MOST_ROWS:]], 1)
    inside[:, :2] = outside[:, :2] = 0
    residual = regression.fit(outside)

    samples = [
        sample_for(distribution, g.features, _free_budget(n, g), _FREE_SEED) for g, n in zip(games, n_rows, strict=True)
    ]
    free = Regression(Design.of(samples, distribution.constrained, outputs.device))
    copied = copy(free.design.masks)
    copied[:, :2] = outputs[:, :2]  # with the true ends, SHAP values keep their sum
    attributed = free.fit(copied)

    # The residuals' own attribution removes the copy's bias, but adds noise. It is trusted more as the budget
    # grows, and wherever it stands out of that noise. Masks that were played count at their true outputs.
    rows, features = (flags.sum(1, keepdim=True).double() for flags in (design.real_rows, design.real_features))
    trust = 1 - 50 * features / (rows + 50 * features) * (MOST_ROWS / rows).clamp_max(1)
    trust = trust.maximum(1 - 1.5 * _ratio(residual.variance, residual.values.square()))
    unseen = design.unseen.repeat_interleave(2, 1)[:, :, None]
    correction, shift = regression.solve(unseen * trust[:, None] * outside + (1 - unseen) * inside)
    values = attributed.values + correction

    # The sandwich variance is that of adding the residuals whole. Adding a part is steadier, but leaves the
    # values shrunk, each by a share of itself that grows with the noise.
    steadier = trust + (1 - trust) * 0.45 * (1 - 2 * features / rows).clamp_min(0.25)
    variance = residual.variance * steadier[:, :, None] + attributed.variance
    shrinkage = 0.2 * (1 - trust) * _ratio(residual.variance * steadier[:, :, None], values.square()).clamp_max(1)
    variance = variance + shrinkage[:, :, None] * values.square()

    share = ((1 - _ratio(variance, plain.variance)) / 0.5).nan_to_num(0).clamp(0, 1)
    share = share * (copy.process.sound[:, None] & ~copy.link.saturated & (plain.variance > 0).any(2))

    def blend(ours: Tensor, theirs: Tensor, weight: Tensor) -> Tensor:
        return torch.where(weight > 0, theirs.lerp(ours, weight), theirs)

    fit = Fit(
        values=blend(values, plain.values, share[:, :, None]),
        base=blend(attributed.base + shift, plain.base, share),
        variance=blend(variance, plain.variance, share[:, :, None]),
        residuals=plain.residuals,
    )
    return Refined(fit, share, copy.process.sound, copy.link.saturated)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    return top.sum(2) / bottom.sum(2).clamp_min(1e-300)
