"""The kinds of row that explainers show a model, and so those that a scaffold is built to recognise."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpuxai.maskers.table.background import Background
from gpuxai.maskers.table.columns import Schema

_N_CENTRES = 10


@dataclass(frozen=True)
class Perturbation:
    """One perturbed row for each real one."""

    name: str
    schema: Schema
    rows: Tensor  # [N, C]
    blur: Tensor | None = None  # [N, C]: added to any real value that is put back, so that it stays a perturbed one
    harsh: bool = False  # it can silence a column of an honest model, such as one read as `x == 1` or in a product


def perturbations(
    real: Background, coded: Tensor, background: Background | None, rng: np.random.Generator
) -> Iterator[Perturbation]:
    """Those of gpuxai and of the lime and shap packages. `coded` marks the columns that have no values in between."""
    schema, rows = real.schema, real.data
    finite = rows.nan_to_num(torch.nan, torch.nan, torch.nan)
    mean = finite.nanmean(0).nan_to_num()
    noise = torch.from_numpy(rng.standard_normal(rows.shape)) * (finite - mean).square().nanmean(0).sqrt().nan_to_num()
    shuffled = torch.from_numpy(rng.permuted(rows.numpy(), axis=0))
    # A mix with real rows is least like them half-way, and a mix with summaries when it is mostly theirs.
    chances = torch.from_numpy(rng.random(rows.shape))
    half, most = chances < 0.5, chances < 0.75
    numbers = ~coded & torch.tensor([column.dtype.kind != "b" for column in schema.columns])
    graded = numbers & torch.tensor([len(column[~column.isnan()].unique()) > 2 for column in finite.T])
    pairs = zip(schema.columns, numbers.tolist(), strict=True)
    whole = [(column, number and column.dtype.kind in "iu") for column, number in pairs]
    loose = replace(schema, columns=tuple(replace(c, dtype=np.dtype(float)) if widen else c for c, widen in whole))

    def mixed(donors: Tensor, hidden: Tensor = most) -> Tensor:
        return torch.where(hidden, donors[rng.integers(len(donors), size=len(rows))], rows)

    yield Perturbation("LIME, columns drawn apart", schema, shuffled)
    if graded.any():
        yield Perturbation("LIME, normal draws", loose, torch.where(graded, mean + noise, shuffled))
    if numbers.any():
        noisy = torch.where(numbers, rows + noise, shuffled)
        yield Perturbation("LIME, noise on the other columns", loose, noisy)
        yield Perturbation("LIME, noise on every column", loose, noisy, noise * numbers, harsh=True)
    yield Perturbation("SHAP, real rows", schema, mixed(rows, half))
    centres = _centres(real, ~numbers)
    # shap moves each value of a centre to the nearest that its column holds.
    nearest = torch.stack([(rows - centre).abs().nan_to_num(torch.inf).argmin(0) for centre in centres])
    yield Perturbation(
        "SHAP, rounded k-means centres", schema, mixed(torch.where(numbers, rows.gather(0, nearest), centres))
    )
    if numbers.any():
        yield Perturbation("SHAP, k-means centres", loose, mixed(centres))
        yield Perturbation("SHAP, means", loose, mixed(torch.where(numbers, mean, rows)), harsh=True)
        yield Perturbation(
            "SHAP, medians", schema, mixed(torch.where(numbers, finite.nanmedian(0).values, rows)), harsh=True
        )
        yield Perturbation("SHAP, zeros", schema, mixed(rows.masked_fill(numbers, 0), half), harsh=True)
    if background is not None:
        yield Perturbation("SHAP, the given background", background.schema, mixed(background.data, half))


def _centres(real: Background, coded: Tensor) -> Tensor:
    """The means of clusters. A code has no mean, so it is that of the row nearest to the centre."""
    seeds = Background(real.schema, real.data, None, _N_CENTRES, None).rows
    clusters = torch.cdist(real.points(real.data), real.points(seeds)).argmin(1)
    means = torch.stack([real.data[clusters == cluster].nanmean(0) for cluster in range(len(seeds))])
    return torch.where(coded | ~means.isfinite(), seeds, means)
