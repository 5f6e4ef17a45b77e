"""Local models that are not a line, fitted to the masks that were played for one."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gpuxai.core.findings import Interaction, Leaf, LocalTree
from gpuxai.estimation.regression import Design, Regression
from gpuxai.estimation.sampling import Sample

_BLOCK_ROWS = 4096
_LEAST_GAIN = 0.005  # of the whole variance, for a split to be worth reading


def _pair_sums(masks: Tensor, weights: Tensor, centre: Tensor | float = 0.0) -> Tensor:
    """Σ weight · (z_i - centre_i)(z_j - centre_j), `[D, D]`."""
    sums = weights.new_zeros((masks.shape[1], masks.shape[1]))
    for rows, own in zip(masks.split(_BLOCK_ROWS), weights.split(_BLOCK_ROWS), strict=True):
        columns = rows.double() - centre
        sums.addmm_(columns.T * own, columns)
    return sums


def interactions(sample: Sample, outputs: Tensor, most: int) -> tuple[Interaction, ...]:
    """Add to the line, one by one, the product that best matches what it misses of `outputs` `[M]`.

    The search ends at a pair that chance could explain, given how many pairs there are to choose from.
    """
    design = Design.of([sample], False, outputs.device)
    masks, weights = design.masks[0], design.weights[0] / design.weights.sum()
    n_features, spread = masks.shape[1], float(outputs.std())
    centre = _pair_sums(masks, weights).diagonal()
    sizes = torch.outer(centre * (1 - centre), centre * (1 - centre)).clamp_min(1e-9)
    chance = math.sqrt(2 * math.log(10 * n_features**2))
    pairs: list[tuple[int, int]] = []
    found: list[Interaction] = []
    fit = Regression(design).fit(outputs[None, :, None])
    spare = math.inf if sample.complete else len(masks) // 4 - n_features // 2  # half the pairs stay free
    while len(pairs) < min(most, math.comb(n_features, 2), spare):
        scores = (_pair_sums(masks, weights * fit.residuals[0, :, 0], centre).square() / sizes).triu(1)
        for pair in pairs:
            scores[pair] = 0
        if not scores.any():
            break
        pairs.append(divmod(int(scores.argmax()), n_features))
        wider = torch.cat([masks, torch.stack([masks[:, i] & masks[:, j] for i, j in pairs], 1)], 1)[None]
        fit = Regression(replace(design, masks=wider, real_features=wider[:, 0])).fit(outputs[None, :, None])
        values, errors = fit.values[0, 0, n_features:].tolist(), fit.variance[0, 0, n_features:].sqrt().tolist()
        if abs(values[-1]) <= chance * errors[-1] + 1e-6 * spread:
            break
        found = list(map(Interaction, pairs, values, errors))
    # A pair that stood in for a later one has nothing left.
    return tuple(sorted((one for one in found if abs(one.value) > 1e-6 * spread), key=lambda one: -abs(one.value)))


def local_tree(sample: Sample, outputs: Tensor, depth: int) -> LocalTree:
    """A regression tree of `outputs` `[M]`."""
    masks, weights = sample.masks.to(outputs.device), (sample.weights / sample.weights.sum()).to(outputs.device)
    variance = float(weights @ (outputs - weights @ outputs).square())

    def grown(own: Tensor) -> LocalTree:
        least = _LEAST_GAIN * variance * float(own.sum()) + 1e-24 * float(outputs[0] ** 2)
        return LocalTree(tuple(_grow(masks, own, outputs, depth, least, not sample.complete)), 0.0)

    tree = grown(weights)
    guesses = tree.predict(masks)
    folds = torch.arange(len(masks), device=masks.device) // 2 % 4
    for fold in () if sample.complete else range(4):
        guesses[folds == fold] = grown(weights * (folds != fold)).predict(masks[folds == fold])
    return tree._replace(fidelity=1 - float(weights @ (outputs - guesses).square()) / variance if variance else 0.0)


def _grow(masks: Tensor, weights: Tensor, outputs: Tensor, depth: int, least: float, sampled: bool) -> list[Leaf]:
    """Each split looks one further ahead, since under XOR no single split gains anything."""
    total = weights.sum()
    mean = weights @ outputs / total
    leaf = [Leaf((), (), float(mean), float(total))]
    if not depth:
        return leaf
    both, sums = _pair_sums(masks, weights), _pair_sums(masks, weights * (outputs - mean))
    kept, kept_sums = both.diagonal(), sums.diagonal()

    def gain(of_sums: Tensor, of_weights: Tensor) -> Tensor:
        return torch.where(of_weights > 1e-9 * total, of_sums.square() / of_weights, 0.0)

    now = ahead = gain(kept_sums, kept) + gain(kept_sums, total - kept)
    if depth > 1:  # row i: the best second split on either side of feature i
        inside = gain(sums, both) + gain(kept_sums[:, None] - sums, kept[:, None] - both)
        neither = total - kept[:, None] - kept + both
        outside = gain(kept_sums - sums, kept - both) + gain(sums - kept_sums[:, None] - kept_sums, neither)
        ahead = inside.amax(1) + outside.amax(1)
    splits = (kept > 1e-9 * total) & (kept < (1 - 1e-9) * total)
    best = int(((ahead + now / 4) * splits).argmax())
    noise = float((weights * (outputs - mean)).square().sum() / total) * sampled
    if not splits[best] or ahead[best] <= max(least, noise * 2 * min(depth, 2) * math.log(3 * len(kept))):
        return leaf
    leaves = []
    for side in (True, False):
        rows = masks[:, best] == side
        below = _grow(masks[rows], weights[rows], outputs[rows], depth - 1, least, sampled)
        leaves += [one._replace(features=(best, *one.features), kept=(side, *one.kept)) for one in below]
    return leaves if len(leaves) > 2 or now[best] > least else leaf
