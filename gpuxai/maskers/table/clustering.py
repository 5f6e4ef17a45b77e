"""Summarising a large background by k-means."""

import warnings

import numpy as np
import torch
from torch import Tensor


def representatives(points: Tensor, weights: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """Choose at most `count` of the points `[N, P]`: the one nearest to each k-means centre.

    A centre is no real row, and a model may not accept it, as with half of a category.

    Returns:
        The indices of the chosen points, in order, and the share of all the `weights` that lies in each one's cluster.
    """
    # A saved run resumes only with the same summary, so this must stay SciPy's k-means. From the same start,
    # scikit-learn's often chooses other rows, above all in tables with duplicate rows or few distinct values.
    from scipy.cluster.vq import kmeans2, vq

    array = points.numpy()
    initial = np.random.default_rng(0).choice(len(array), count, replace=False)
    with warnings.catch_warnings(action="ignore"):  # an empty cluster merely gets no weight
        centres, cluster_of_point = kmeans2(array, array[initial], minit="matrix")
    nearest_to_centre, _ = vq(centres, array)
    representative_of_point = torch.from_numpy(nearest_to_centre[cluster_of_point]).long()
    totals = representative_of_point.bincount(weights).double()
    chosen = totals.nonzero()[:, 0]
    return chosen, totals[chosen] / totals.sum()
