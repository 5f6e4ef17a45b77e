"""Local models that are not a line: interactions, and a small tree. Both reuse the masks that LIME evaluated."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gpuxai.core.findings import Interaction, Leaf, LocalTree
from gpuxai.estimation.regression import Design, Fit, Regression
from gpuxai.estimation.sampling import Sample

_BLOCK_ROWS = 4096

# Interactions.
_LEAST_PRODUCT_VARIANCE = 1e-9
_NEGLIGIBLE_INTERACTION = 1e-6  # of the outputs' standard deviation

# Trees.
_LEAST_GAIN = 0.005  # of the whole variance, for a split to be worth reading
_ROUNDING_GAIN = 1e-24  # of the squared prediction; a smaller gain may be rounding alone
_EMPTY_SHARE = 1e-9  # of a node's weight; a side with less counts as empty
_OWN_GAIN_WEIGHT = 0.25  # of two splits that lead to equally good ones, this prefers the one that is better by itself
_LEVELS_SEARCHED = 2  # a split is judged together with the best next ones
_SPLITS_PER_FEATURE = 3  # the test against chance counts each feature's split this often; a margin, and not derived
_N_FOLDS = 4  # of the cross-validation that gives a tree's fidelity


def _product_sums(masks: Tensor, weights: Tensor, centre: Tensor | float = 0.0) -> Tensor:
    """Σ weight·(zᵢ - centreᵢ)(zⱼ - centreⱼ) over the masks z `[M, D]`, as `[D, D]`.

    With no centre, that is the weight of the masks that keep both i and j, and the diagonal is of those that keep i.
    """
    n_features = masks.shape[1]
    sums = weights.new_zeros((n_features, n_features))
    for block, block_weights in zip(masks.split(_BLOCK_ROWS), weights.split(_BLOCK_ROWS), strict=True):
        columns = block.double() - centre
        sums.addmm_(columns.T * block_weights, columns)
    return sums


def interactions(sample: Sample, outputs: Tensor, most: int) -> tuple[Interaction, ...]:
    """Up to `most` edges whose two features act together on `outputs` `[M]`, strongest first.

    This is forward selection. Each step adds to the line the product of two features that best matches its residuals,
    and refits. Any two features may form an edge here, and not only neighbours. The search ends at an edge that chance
    could explain, given how many there are to choose from.
    """
    design = Design.of([sample], constrained=False, device=outputs.device)
    masks = design.masks[0]
    weights = design.weights[0] / design.weights.sum()
    n_masks, n_features = masks.shape
    keep_chances = _product_sums(masks, weights).diagonal()
    variances = keep_chances * (1 - keep_chances)
    product_variances = torch.outer(variances, variances).clamp_min(_LEAST_PRODUCT_VARIANCE)

    negligible = _NEGLIGIBLE_INTERACTION * float(outputs.std())
    # The greatest of n standard normals is about √(2·log n). This n is twenty times the D² / 2 edges, for a margin.
    z_by_chance = math.sqrt(2 * math.log(10 * n_features**2))
    most = min(most, math.comb(n_features, 2))
    if not sample.complete:
        # Of the M / 2 pairs of masks, D go to fix the slopes. Edges may use half of the rest, and the other half is
        # left to measure the errors.
        most = min(most, n_masks // 4 - n_features // 2)

    edges: list[tuple[int, int]] = []
    accepted: list[Interaction] = []
    fit = Regression(design).fit(outputs[None, :, None])
    while len(edges) < most:
        covariances = _product_sums(masks, weights * fit.residuals[0, :, 0], keep_chances)
        gains = (covariances.square() / product_variances).triu(1)
        for edge in edges:
            gains[edge] = 0
        if not gains.any():
            break
        edges.append(divmod(int(gains.argmax()), n_features))

        fit = _fit_with_products(design, edges, outputs)
        values = fit.values[0, 0, n_features:].tolist()
        stderrs = fit.variance[0, 0, n_features:].sqrt().tolist()
        if abs(values[-1]) <= z_by_chance * stderrs[-1] + negligible:
            break
        widened_stderrs = fit.uncertainty.squared_stderr()[0, 0, n_features:].sqrt().tolist()
        accepted = list(map(Interaction, edges, values, widened_stderrs))

    # An edge that only stood in for a later one has nothing left.
    remaining = [interaction for interaction in accepted if abs(interaction.value) > negligible]
    return tuple(sorted(remaining, key=lambda interaction: -abs(interaction.value)))


def _fit_with_products(design: Design, edges: list[tuple[int, int]], outputs: Tensor) -> Fit:
    """The fit on one input's D features, followed by a feature for each edge, which is kept when both of its are."""
    masks = design.masks[0]
    products = torch.stack([masks[:, first] & masks[:, second] for first, second in edges], 1)
    wider = torch.cat([masks, products], 1)[None]
    wider_design = replace(design, masks=wider, valid_features=torch.ones_like(wider[:, 0]))
    return Regression(wider_design).fit(outputs[None, :, None])


def local_tree(sample: Sample, outputs: Tensor, depth: int) -> LocalTree:
    """A regression tree of `outputs` `[M]`. Its fidelity is cross-validated, unless the sample has every mask."""
    masks = sample.masks.to(outputs.device)
    weights = (sample.weights / sample.weights.sum()).to(outputs.device)
    variance = float(weights @ (outputs - weights @ outputs).square())

    def fit_tree(row_weights: Tensor) -> LocalTree:
        least_gain = _LEAST_GAIN * variance * float(row_weights.sum()) + _ROUNDING_GAIN * float(outputs[0] ** 2)
        leaves = _grow(masks, row_weights, outputs, depth, least_gain, is_sampled=not sample.complete)
        return LocalTree(tuple(leaves), fidelity=0.0)

    tree = fit_tree(weights)
    if not variance:
        return tree
    predicted = tree.predict(masks)
    if not sample.complete:
        folds = torch.arange(len(masks), device=masks.device) // 2 % _N_FOLDS  # a pair of masks stays together
        for fold in range(_N_FOLDS):
            held_out = folds == fold
            predicted[held_out] = fit_tree(weights * ~held_out).predict(masks[held_out])
    unexplained = float(weights @ (outputs - predicted).square())
    return tree._replace(fidelity=1 - unexplained / variance)


def _grow(
    masks: Tensor, weights: Tensor, outputs: Tensor, depth: int, least_gain: float, is_sampled: bool
) -> list[Leaf]:
    """The leaves under the node that holds these masks. A split's gain is the weighted squared error it removes."""
    total_weight = weights.sum()
    mean = weights @ outputs / total_weight
    unsplit = [Leaf(features=(), kept=(), value=float(mean), share=float(total_weight))]
    if not depth:
        return unsplit

    weighted_residuals = weights * (outputs - mean)
    gains, gains_ahead, can_split = _split_gains(masks, weights, weighted_residuals, look_ahead=depth > 1)
    best = int(((gains_ahead + gains * _OWN_GAIN_WEIGHT) * can_split).argmax())
    gain_by_chance = 0.0
    if is_sampled:
        # A useless split's gain is a scaled square of a normal, and the greatest of n such squares is about 2·log n
        # times their mean. Each level that was searched can gain that much by chance.
        useless_gain = float(weighted_residuals.square().sum() / total_weight)
        n_levels = min(depth, _LEVELS_SEARCHED)
        n_splits = _SPLITS_PER_FEATURE * masks.shape[1]
        gain_by_chance = useless_gain * 2 * n_levels * math.log(n_splits)
    if not can_split[best] or gains_ahead[best] <= max(least_gain, gain_by_chance):
        return unsplit

    leaves = []
    for kept in (True, False):
        rows = masks[:, best] == kept
        for leaf in _grow(masks[rows], weights[rows], outputs[rows], depth - 1, least_gain, is_sampled):
            leaves.append(leaf._replace(features=(best, *leaf.features), kept=(kept, *leaf.kept)))
    # A split that was made for the sake of later ones is undone if none followed.
    if len(leaves) > 2 or gains[best] > least_gain:
        return leaves
    return unsplit


def _split_gains(
    masks: Tensor, weights: Tensor, weighted_residuals: Tensor, look_ahead: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For a split on each feature, `[D]`: its gain; that with the best next splits; and whether it has two sides.

    Looking ahead is needed because under XOR no single split gains anything.
    """
    total_weight = weights.sum()

    def gain(residual_sum: Tensor, weight: Tensor) -> Tensor:
        """Of giving a set of masks its own mean."""
        return torch.where(weight > _EMPTY_SHARE * total_weight, residual_sum.square() / weight, 0.0)

    # The weight and the sum of weighted residuals of the masks that keep both i and j, [D, D], and that keep i, [D].
    both_weight = _product_sums(masks, weights)
    both_sum = _product_sums(masks, weighted_residuals)
    kept_weight = both_weight.diagonal()
    kept_sum = both_sum.diagonal()
    can_split = (kept_weight > _EMPTY_SHARE * total_weight) & (kept_weight < (1 - _EMPTY_SHARE) * total_weight)
    gains = gain(kept_sum, kept_weight) + gain(-kept_sum, total_weight - kept_weight)  # the residuals sum to zero
    if not look_ahead:
        return gains, gains, can_split

    # Entry (i, j) splits on i and then on j. The other three quarters follow by inclusion and exclusion.
    both = gain(both_sum, both_weight)
    only_first = gain(kept_sum[:, None] - both_sum, kept_weight[:, None] - both_weight)
    best_where_kept = (both + only_first).amax(1)
    only_second = gain(kept_sum - both_sum, kept_weight - both_weight)
    neither_weight = total_weight - kept_weight[:, None] - kept_weight + both_weight
    neither = gain(both_sum - kept_sum[:, None] - kept_sum, neither_weight)
    best_where_hidden = (only_second + neither).amax(1)
    return gains, best_where_kept + best_where_hidden, can_split
