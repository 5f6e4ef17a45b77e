"""The kinds of row that explainers show a model, and so those that a scaffold is built to recognise."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuxai.audit.learner import small_fits
from gpuxai.maskers.table.columns import Schema

_N_CENTRES = 10
_N_RESTARTS = 10  # of k-means, as in shap.kmeans
# The chance that a cell is hidden. A mix with real rows is least like them half-way, and a mix with summaries when it
# is mostly theirs.
_HALF = 0.5
_MOSTLY = 0.75


class EncodedRows(NamedTuple):
    """Rows as numbers, and the schema that turns them back into what the model takes."""

    schema: Schema
    rows: Tensor  # [N, C] float64


@dataclass(frozen=True)
class Perturbation:
    """One perturbed row for each real one."""

    name: str
    schema: Schema
    rows: Tensor  # [N, C]
    noise: Tensor | None = None  # [N, C]: added to any real value that is put back, so that it stays a perturbed one
    harsh: bool = False  # it can silence a column of an honest model, such as one read as `x == 1` or in a product


def perturbations(
    real: EncodedRows, categorical: Tensor, centres: Tensor, background: EncodedRows | None, rng: np.random.Generator
) -> Iterator[Perturbation]:
    """Those of gpuxai and of the lime and shap packages.

    Args:
        categorical: `[C]` bool, the columns that have no values in between their levels.
        centres: `[K, C]`, from `kmeans_centres` of the real rows in the user's order.
        background: the rows that the model's SHAP explanations use, if they are known.
    """
    schema, rows = real
    numeric = ~categorical & torch.tensor([column.dtype.kind != "b" for column in schema.columns])
    float_schema = _allow_fractions(schema, numeric)
    finite = _finite(rows)
    means = finite.nanmean(0).nan_to_num()
    deviations = (finite - means).square().nanmean(0).sqrt().nan_to_num()

    noise = torch.from_numpy(rng.standard_normal(rows.shape)) * deviations
    shuffled = torch.from_numpy(rng.permuted(rows.numpy(), axis=0))
    draws = torch.from_numpy(rng.random(rows.shape))

    def mixed(fills: Tensor, chance: float) -> Tensor:
        """Each real row, with some of its cells hidden by those of a random row of `fills`."""
        chosen = fills[rng.integers(len(fills), size=len(rows))]
        return torch.where(draws < chance, chosen, rows)

    yield Perturbation("LIME, columns drawn apart", schema, shuffled)
    n_distinct = torch.tensor([len(column[~column.isnan()].unique()) for column in finite.T])
    continuous = numeric & (n_distinct > 2)
    if continuous.any():
        normal = torch.where(continuous, means + noise, shuffled)
        yield Perturbation("LIME, normal draws", float_schema, normal)
    if numeric.any():
        noisy = torch.where(numeric, rows + noise, shuffled)
        yield Perturbation("LIME, noise on the other columns", float_schema, noisy)
        yield Perturbation("LIME, noise on every column", float_schema, noisy, noise * numeric, harsh=True)

    yield Perturbation("SHAP, real rows", schema, mixed(rows, _HALF))
    rounded = round_to_columns(centres, rows)
    yield Perturbation("SHAP, rounded k-means centres", schema, mixed(rounded, _MOSTLY))
    if numeric.any():
        # A table is often standardised before it is clustered, which gives other centres. These stand for that way.
        scales = torch.where(deviations > 0, deviations, 1.0)
        standard_centres = kmeans_centres(rows / scales) * scales
        has_mean = numeric & (n_distinct > 0)
        unrounded = torch.where(has_mean, standard_centres, round_to_columns(standard_centres, rows))
        yield Perturbation("SHAP, k-means centres", float_schema, mixed(unrounded, _MOSTLY))
        at_means = torch.where(numeric, means, rows)
        yield Perturbation("SHAP, means", float_schema, mixed(at_means, _MOSTLY), harsh=True)
        at_medians = torch.where(numeric, finite.nanmedian(0).values, rows)
        yield Perturbation("SHAP, medians", schema, mixed(at_medians, _MOSTLY), harsh=True)
        at_zero = rows.masked_fill(numeric, 0)
        yield Perturbation("SHAP, zeros", schema, mixed(at_zero, _HALF), harsh=True)
    if background is not None:
        yield Perturbation("SHAP, the given background", background.schema, mixed(background.rows, _HALF))


def kmeans_centres(rows: Tensor) -> Tensor:
    """The centres `[K, C]` that `shap.kmeans` finds for rows in this order, before it rounds them.

    As there, columns are not scaled, codes count as numbers, and a missing value is its column's mean.
    """
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    finite = _finite(rows)
    # Dividing by a power of two changes no cluster, and keeps the squares of huge values finite.
    exponent = int(finite.nan_to_num().abs().max().frexp().exponent)
    scale = 2.0 ** max(0, exponent - 1)
    scaled = finite / scale
    points = torch.where(scaled.isnan(), scaled.nanmean(0).nan_to_num(), scaled)
    # The warning is of fewer distinct rows than centres, which merely repeats some centres.
    with small_fits(), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        clustering = KMeans(_N_CENTRES, n_init=_N_RESTARTS, random_state=0).fit(points.numpy())
    return torch.from_numpy(clustering.cluster_centers_) * scale


def round_to_columns(centres: Tensor, rows: Tensor) -> Tensor:
    """Move each value of each centre to the nearest that its column holds, as `shap.kmeans` does."""
    nearest = [(rows - centre).abs().nan_to_num(torch.inf).argmin(0) for centre in centres]
    return rows.gather(0, torch.stack(nearest))


def _finite(rows: Tensor) -> Tensor:
    """With infinities counted as missing."""
    return rows.nan_to_num(torch.nan, torch.nan, torch.nan)


def _allow_fractions(schema: Schema, numeric: Tensor) -> Schema:
    """The schema with its numeric columns of integers turned to floats."""
    columns = list(schema.columns)
    for index, column in enumerate(columns):
        if numeric[index] and column.dtype.kind in "iu":
            columns[index] = replace(column, dtype=np.dtype(float))
    return replace(schema, columns=tuple(columns))
