"""scikit-learn's boosted trees, set up for the many small fits by which an audit learns a model's rule."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

_N_FOLDS = 4
_N_BINS = 64  # of a column of numbers; also the most levels of a categorical one that are told apart
_DEPTH = 3
_LEAF_PENALTY = 5.0  # L2, so it shrinks each leaf as much as this many rows without a residual would
_LARGEST_INPUT = 1e300  # stands for infinity, so that the midpoint of any two values is a number
_LARGEST_OUTPUT = 1e12  # a model may explode on perturbed rows, and scikit-learn holds residuals in float32

# scikit-learn boosts one output at a time. To bound the time, several outputs get fewer trees each, with longer steps.
_MOST_TREES = 40  # of one output
_TREES_IN_ALL = 60
_LEAST_TREES = 8
_TOTAL_STEP = 10.0  # the learning rate times the number of trees
_LONGEST_STEP = 0.7


@functools.cache
def _thread_pools() -> Any:
    """Cached, as finding them means a scan of every loaded library."""
    import sklearn  # noqa: F401  (it loads the OpenMP runtime that is to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def small_fits() -> Iterator[None]:
    """Run scikit-learn on one thread. On so few rows more threads mostly wait, and they sum in no fixed order."""
    from sklearn import config_context

    with _thread_pools().limit(limits=1), config_context(skip_parameter_validation=True):
        yield


class Encoder:
    """Turns rows `[..., C]` into the trees' inputs, of the same shape.

    Numbers stay as they are, with NaN for a missing one. A categorical value becomes its level's rank by frequency
    among the real rows, so that each common level has a bin of its own and all rare ones share the last. That is
    several times faster than one-hot inputs.
    """

    def __init__(self, real_rows: Tensor, categorical: Tensor) -> None:
        self._levels = {}
        for column in categorical.nonzero()[:, 0].tolist():
            levels, counts = _missing_as_level(real_rows[:, column]).unique(return_counts=True)
            commonest_first = counts.argsort(descending=True, stable=True)
            self._levels[column] = levels[commonest_first[: _N_BINS - 1]]

    def __call__(self, rows: Tensor) -> Tensor:
        inputs = rows.clamp(-_LARGEST_INPUT, _LARGEST_INPUT)
        for column, levels in self._levels.items():
            matches = _missing_as_level(rows[..., column, None]) == levels
            is_common, ranks = matches.max(-1)
            inputs[..., column] = torch.where(is_common, ranks, len(levels))
        return inputs


def _missing_as_level(values: Tensor) -> Tensor:
    """NaN equals nothing, so it is replaced by a value that equals itself."""
    return values.nan_to_num(torch.inf)


class BoostedTrees:
    """A least-squares fit from inputs `[N, C]` to outputs `[N, T]` of about unit size. It draws nothing at random."""

    def __init__(self, inputs: Tensor, outputs: Tensor) -> None:
        from sklearn.ensemble import HistGradientBoostingRegressor

        n_trees = min(_MOST_TREES, max(_LEAST_TREES, _TREES_IN_ALL // outputs.shape[1]))
        # Some versions of scikit-learn cannot bin an input that is always missing.
        features = inputs.masked_fill(inputs.isnan().all(0), 0).numpy()
        outputs = outputs.nan_to_num().clamp(-_LARGEST_OUTPUT, _LARGEST_OUTPUT)
        self._regressors = []
        with small_fits():
            for output in outputs.T:
                regressor = HistGradientBoostingRegressor(
                    max_iter=n_trees,
                    learning_rate=min(_LONGEST_STEP, _TOTAL_STEP / n_trees),
                    max_depth=_DEPTH,
                    max_bins=_N_BINS,
                    min_samples_leaf=1,  # the penalty holds small leaves back
                    l2_regularization=_LEAF_PENALTY,
                    early_stopping=False,
                    random_state=0,
                )
                self._regressors.append(regressor.fit(features, output.numpy()))

    def __call__(self, inputs: Tensor) -> Tensor:
        """From `[..., C]` to `[..., T]`."""
        rows = inputs.flatten(0, -2).numpy()
        with small_fits():
            predictions = [regressor.predict(rows) for regressor in self._regressors]
        return torch.from_numpy(np.stack(predictions, 1)).view(*inputs.shape[:-1], -1)


class CrossFitted:
    """Predicts each row by trees that never saw it, as cross-validation does. The rows must be in random order."""

    def __init__(self, inputs: Tensor, outputs: Tensor) -> None:
        folds = torch.arange(len(inputs)) * _N_FOLDS // len(inputs)
        self._fold_sizes = folds.bincount().tolist()
        self._trees = [BoostedTrees(inputs[folds != fold], outputs[folds != fold]) for fold in range(_N_FOLDS)]

    def __call__(self, inputs: Tensor) -> Tensor:
        """For the rows that it was fitted to, or changed copies of them in the same order: `[..., N, C]`."""
        folds = inputs.split(self._fold_sizes, -2)
        return torch.cat([trees(fold) for trees, fold in zip(self._trees, folds, strict=True)], -2)
