"""Learning a model's last feature map, with a Gaussian process for each of its cells.

A cell sees mostly the regions near it, so it is a far easier function to learn than the output, and one model call
shows all of the cells. Each process finds from the data which features its cell sees. So nothing is assumed of how the
map lies on the input, which a wrapper may have cropped or flipped.

The package's docstring has the key to the shapes. Here G is 1, and C counts the cells.
"""

from dataclasses import replace

import torch
from torch import Tensor

from gpuxai.estimation.covariance import TrainingSet
from gpuxai.estimation.gaussian_process import GaussianProcess
from gpuxai.estimation.learning import Recipe, learn
from gpuxai.estimation.links import Link
from gpuxai.estimation.uncertainty import TINY

# These were set with those of `learning`.
_CELL = Recipe(
    initial_log_scales={
        "gaussian": 0.3,
        "gaussian_decay": 0.4,
        "gaussian_power": 0.0,
        "gaussian_size_decay": 0.5,
        "gaussian_size_power": -0.6,
        "noise": -3.6,
        "guess_strength": 0.1,
        "local_guess_strength": -0.25,
    },
    n_steps=4,
    amount_rate=0.15,
    shape_rate=0.1,
    offset_rate=0.2,
    rows_per_step=128,
    offset_variance=4.0,  # a cell's many channels are worth about so many independent columns
)
_MASKS_PER_STEP = 32  # a larger sample repays more steps than the least, and can afford them
_MOST_STEPS = 12
_ROWS_FOR_LONGER_RUNS = (1100, 1500)  # past each, one more cell joins each run; see `_merged`
_WHITENING_RIDGE = 2.5  # times the mean variance of a cell's channels
_EVIDENCE_SHARE = 0.1  # of the fit targets' importance, for the targets' own evidence
_COVARIANCE_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 24}  # of the training covariances that are solved together


class MapProcess:
    """Predicts the part of the link's P columns that the feature map explains, as `GaussianProcess` does.

    Args:
        maps: `[N, C, R]`, the evaluator's "map" output on the training masks.
    """

    def __init__(self, training: TrainingSet, link: Link, maps: Tensor) -> None:
        by_cell = _merged(maps.transpose(0, 1))
        evidence = link.evidence(_centred(by_cell))  # [C, N, T]
        n_steps = min(_MOST_STEPS, max(_CELL.n_steps, len(maps) // _MASKS_PER_STEP))
        hyperparameters = learn(replace(_CELL, n_steps=n_steps), training, map_fit_targets(link, by_cell))

        n_cells, n_rows, _ = by_cell.shape
        n_features = training.masks.shape[2]
        step = max(1, _COVARIANCE_ELEMENTS[maps.device.type] // (n_rows * max(n_rows, n_features)))
        parts = [slice(start, start + step) for start in range(0, n_cells, step)]
        self._processes = [GaussianProcess(training, hyperparameters.select(part), evidence[part]) for part in parts]

        self._evidence = evidence.sum(0, keepdim=True)
        self._to_columns = link.evidence_to_columns(self._evidence)  # [T, P]
        self.factorised = torch.cat([process.factorised for process in self._processes]).all(0, keepdim=True)

    def scale(self, amounts: Tensor) -> None:
        """From now on, take only these `amounts` `[1, T]` of each target's evidence."""
        self._to_columns = self._to_columns * amounts.T

    @property
    def observed(self) -> Tensor:
        """The map's part of the columns on the training masks, `[1, N, P]`."""
        return self._evidence @ self._to_columns

    @property
    def held_out(self) -> Tensor:
        return self._total([process.held_out for process in self._processes])

    @property
    def fitted(self) -> Tensor:
        return self._total([process.fitted for process in self._processes])

    def predict(self, masks: Tensor) -> Tensor:
        return self._total([process.predict(masks).sum(0, keepdim=True) for process in self._processes])

    def predict_changes(self, masks: Tensor) -> tuple[Tensor, Tensor]:
        n_targets = len(self._to_columns)
        predictions = []
        changes = self._to_columns.new_zeros((1, masks.shape[1], n_targets, masks.shape[2]))
        for process in self._processes:
            predicted, cell_changes = process.predict_changes(masks)
            predictions.append(predicted)
            changes += cell_changes.sum(0)
        return self._total(predictions), self._to_columns.T @ changes

    def _total(self, evidence: list[Tensor]) -> Tensor:
        """From each target's evidence in some cells, each `[C, B, T]`, to the columns `[1, B, P]`."""
        return torch.cat(evidence).sum(0, keepdim=True) @ self._to_columns


def map_fit_targets(link: Link, by_cell: Tensor) -> Tensor:
    """From a map `[C, N, R]` to columns whose variances sum to 1 in each cell.

    A cell's channels all see the same regions, so each is evidence of which those are. But they move together much of
    the time. Partly whitening them keeps the few strongest patterns from drowning the rest.
    """
    centred = _centred(by_cell)
    gradients, random = centred.tensor_split([link.n_gradients], 2)
    channels = torch.cat([_unit_variance(gradients), _unit_variance(random)], 2)
    _, n_rows, n_channels = channels.shape
    covariance = channels.mT @ channels / n_rows
    mean_variance = 2 / n_channels
    covariance.diagonal(dim1=1, dim2=2).add_(_WHITENING_RIDGE * mean_variance)
    factor = torch.linalg.cholesky_ex(covariance).L
    whitened = _unit_variance(torch.linalg.solve_triangular(factor, channels.mT, upper=False).mT)
    evidence = _unit_variance(link.evidence(centred))
    return torch.cat([(1 - _EVIDENCE_SHARE) ** 0.5 * whitened, _EVIDENCE_SHARE**0.5 * evidence], 2)


def _merged(by_cell: Tensor) -> Tensor:
    """Add up runs of cells `[C, N, R]` if N is large. A process then learns a wider area well, but costs N³."""
    run_length = 1 + sum(by_cell.shape[1] > n_rows for n_rows in _ROWS_FOR_LONGER_RUNS)
    return torch.stack([run.sum(0) for run in by_cell.split(run_length)])


def _centred(by_cell: Tensor) -> Tensor:
    """In float64, as the map may have any scale."""
    wide = by_cell.double()
    return wide - wide.mean(1, keepdim=True)


def _unit_variance(columns: Tensor) -> Tensor:
    """Scale each cell's centred columns `[C, N, ...]` together."""
    total_variance = columns.square().mean(1, keepdim=True).sum(2, keepdim=True)
    return columns / total_variance.clamp_min(TINY).sqrt()
