"""The surrogate: a model of some games, learnt from their evaluated masks, whose calls are free.

The package's docstring has the key to the shapes. This module reads nothing back from the GPU.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gpuxai.estimation.covariance import TrainingSet
from gpuxai.estimation.evaluated import EvaluatedSample
from gpuxai.estimation.gaussian_process import GaussianProcess
from gpuxai.estimation.learning import Recipe, learn, standardise
from gpuxai.estimation.links import Link
from gpuxai.estimation.map_process import MapProcess, map_fit_targets
from gpuxai.estimation.regression import Design
from gpuxai.estimation.uncertainty import TINY

# The factorisation is cubic in the training rows. Later rows still correct the surrogate's values.
MOST_TRAINING_ROWS = 2048  # must be even, so that no pair is split
_CALIBRATION_RIDGE = 10  # times one row's mean squared error: a prior variance of 1/10 on each adjustment's amount
_POOLED_SHARE = 0.6  # of the fit targets' importance
_MAP_PREFERENCE = 1.3  # held-out residuals flatter the process without the map, so the map's is raised by this
_CHUNK_ELEMENTS = 1 << 21  # of the columns that are predicted at a time

# These were set with those of `learning`.
_WHOLE_GAME = Recipe(
    initial_log_scales={
        "gaussian": -1.0,
        "gaussian_decay": -0.1,
        "gaussian_power": 0.3,
        "gaussian_size_decay": -1.0,
        "gaussian_size_power": 0.3,
        "second_gaussian": -0.7,
        "second_gaussian_decay": -1.0,
        "second_gaussian_power": 0.5,
        "second_gaussian_size_decay": 1.3,
        "second_gaussian_size_power": -1.0,
        "linear": -2.5,
        "quadratic": -3.5,
        "edge": -3.3,
        "noise": -4.0,
        "guess_strength": -0.8,
        "local_guess_strength": -2.0,
    },
    n_steps=12,
    rows_per_step=320,
    amount_rate=0.45,
    shape_rate=0.3,
)
# What the feature map leaves out is a small part of the game, and its hyperparameters matter less.
_REMAINDER = replace(_WHOLE_GAME, n_steps=6)


class Surrogate:
    """G games as learnt from their first N masks: Gaussian processes, a link, and a calibration of the result.

    Args:
        with_map: learn the feature map of the batch's one game, and then what that leaves unexplained.

    Attributes:
        factorised: `[G]` bool, as in `GaussianProcess`.
        saturated: `[G, T]` bool, as in `Link`.
        n_columns: P.
        uses_map: as asked, if there is one.
    """

    def __init__(self, batch: Sequence[EvaluatedSample], design: Design, outputs: Tensor, with_map: bool) -> None:
        rows = slice(MOST_TRAINING_ROWS)
        self._link = Link(batch, outputs[:, rows], design.valid_rows[:, rows])
        training = TrainingSet.of([evaluated.game for evaluated in batch], design, self._link.noise())
        columns = self._link.columns()
        self.n_columns = columns.shape[2]

        maps = batch[0].maps
        self.uses_map = with_map and maps is not None
        self._processes: list[GaussianProcess | MapProcess]
        if with_map and maps is not None:
            self._processes = list(_learn_with_map(training, self._link, maps))
        else:
            hyperparameters = learn(_WHOLE_GAME, training, _fit_targets(training, self._link, columns, maps))
            self._processes = [GaussianProcess(training, hyperparameters, columns)]

        held_out_terms = self._link.output_terms(_total([process.held_out for process in self._processes]))
        self._term_weights = _calibrate(held_out_terms, outputs[:, rows], design.weights[:, rows])
        self._held_out = (held_out_terms * self._term_weights).sum(3)  # [G, N, T]
        self._fitted = self._outputs(_total([process.fitted for process in self._processes]))

        self.factorised = torch.stack([process.factorised for process in self._processes]).all(0)
        self.saturated = self._link.saturated

    def __call__(self, masks: Tensor) -> Tensor:
        """From any masks `[G, B, D]` to predicted outputs `[G, B, T]`."""
        chunks = masks.split(max(1, _CHUNK_ELEMENTS // (len(masks) * self.n_columns)), 1)
        predicted = (_total([process.predict(chunk) for process in self._processes]) for chunk in chunks)
        return torch.cat([self._outputs(columns) for columns in predicted], 1)

    def effects(self, masks: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted outputs, and how much greater each is with each feature kept than hidden, `[G, B, T, D]`."""
        predictions, changes = zip(*(process.predict_changes(masks) for process in self._processes), strict=True)
        columns = _total(predictions)
        outputs = self._outputs(columns)
        flipped_columns = _total(changes).add_(columns[..., None]).mT  # [G, B, D, P]
        flipped = torch.unflatten(self._outputs(flipped_columns.flatten(1, 2)), 1, masks.shape[1:]).mT
        return outputs, (outputs[..., None] - flipped) * (2 * masks[:, :, None] - 1)

    def residuals(self, design: Design, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The true outputs `[G, M, T]` less the surrogate's, on all the evaluated masks: in sample, and held out.

        The surrogate fits its training rows too well for their residuals to show its error elsewhere. A held-out
        residual comes much closer, as the row's pair is left out of the process's solve. It is still a little
        optimistic, since the hyperparameters and the calibration saw that pair. Rows past the first N are unseen.
        """
        n_training_rows = self._held_out.shape[1]
        unseen = outputs[:, :0]
        if outputs.shape[1] > n_training_rows:
            unseen = self(design.masks[:, n_training_rows:])
        in_sample = outputs - torch.cat([self._fitted, unseen], 1)
        held_out = outputs - torch.cat([self._held_out, unseen], 1)
        held_out[:, :2] = 0  # the ends are known, and are never predicted
        if design.constrained:  # the surrogate is attributed with the true ends in place of its own
            in_sample[:, :2] = 0
        return in_sample, held_out

    def _outputs(self, columns: Tensor) -> Tensor:
        """From `[G, B, P]` to `[G, B, T]`."""
        return (self._link.output_terms(columns) * self._term_weights).sum(3)


def _learn_with_map(training: TrainingSet, link: Link, maps: Tensor) -> tuple[MapProcess, GaussianProcess]:
    """A process for the feature map, and one for what that leaves of the link's columns."""
    columns = link.columns()
    map_process = MapProcess(training, link, maps)
    hyperparameters = learn(_REMAINDER, training, _fit_targets(training, link, columns - map_process.observed, maps))

    # A head that is not linear, such as a layer norm, may undo part of what the cells show. So take only as much from
    # the map as predicts the held-out log-odds best. The second process is linear in its columns, so one fit to both
    # sets of columns shows every such mixture.
    both = GaussianProcess(training, hyperparameters, torch.cat([columns, map_process.observed], 2))
    without_map, map_part = both.held_out.chunk(2, 2)
    baseline = link.log_odds(without_map)
    wanted = link.log_odds(columns) - baseline
    offered = link.log_odds(without_map - map_part + map_process.held_out) - baseline
    weighted = offered / training.noise[:, :, None]
    amounts = (weighted * wanted).sum(1) / (weighted * offered).sum(1).clamp_min(TINY)  # [1, T]
    map_process.scale((_MAP_PREFERENCE * amounts).clamp(0, 1))
    return map_process, GaussianProcess(training, hyperparameters, columns - map_process.observed)


def _fit_targets(training: TrainingSet, link: Link, columns: Tensor, maps: Tensor | None) -> Tensor:
    """For a process of the whole game. Pooled channels show which features matter far better than a few logits do."""
    fit_targets = standardise(*link.fit_targets(columns), training.valid_rows)
    if maps is None:
        return fit_targets
    pooled = map_fit_targets(link, maps.sum(1)[None]).nan_to_num(0)  # a broken map must not spoil the fallback
    return torch.cat([(1 - _POOLED_SHARE) ** 0.5 * fit_targets, _POOLED_SHARE**0.5 * pooled], 2)


def _total(parts: Sequence[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])


def _calibrate(terms: Tensor, outputs: Tensor, weights: Tensor) -> Tensor:
    """How much to take of each of the link's held-out terms `[G, N, T, 4]`, as `[G, 1, T, 4]`.

    The first term is taken whole. What it misses of `outputs` `[G, N, T]` is fitted to the three adjustments, by a
    ridge regression under the masks' own `weights` `[G, N]`.
    """
    sampled = slice(2, None)  # the ends are known, and are never predicted
    root_weights = weights[:, sampled, None, None].sqrt()
    adjustments = (terms[:, sampled, :, 1:] * root_weights).transpose(1, 2)  # [G, T, N - 2, 3]
    errors = outputs - terms[..., 0]
    errors = (errors[:, sampled, :, None] * root_weights).transpose(1, 2)  # [G, T, N - 2, 1]

    n_weighted_rows = (root_weights > 0).sum(1)
    ridge = _CALIBRATION_RIDGE * errors.square().sum(2) / n_weighted_rows + TINY
    gram = adjustments.mT @ adjustments
    gram.diagonal(dim1=2, dim2=3).add_(ridge)
    amounts = torch.linalg.solve_ex(gram, adjustments.mT @ errors).result[..., 0]  # [G, T, 3]
    return torch.cat([torch.ones_like(amounts[..., :1]), amounts], 2)[:, None]
