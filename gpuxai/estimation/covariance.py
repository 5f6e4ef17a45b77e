"""The covariance function of the surrogate's Gaussian processes: how alike it expects two masks' outputs to be.

The package's docstring has the key to the shapes. An edge (i, j) here joins two neighbouring features.

Write each mask as signs s, +1 for kept and -1 for hidden. Let w be the features' learnt relevances, which sum to 1,
and u = Σ wⱼ·sⱼ, which measures how much of what is relevant is kept. Three similarities between masks s and s' each
describe one kind of game:

    linear   = Σ wⱼ²·sⱼ·s'ⱼ / Σ wⱼ²                                  features add up
    edge     = Σ wᵢ·wⱼ·sᵢ·sⱼ·s'ᵢ·s'ⱼ / Σ wᵢ·wⱼ, over edges            neighbours act together
    gaussian = exp(-decay·Σ wⱼ·(1 - sⱼ·s'ⱼ) - size_decay·(u - u')²)   masks that differ little are alike

The covariance is 1, which stands for the unknown mean, plus a learnt amount of each and of linear². There may be two
Gaussians, and each takes its own powers of w.

These forms are chosen because flipping one sign changes each in a simple way. So the predictions for all D masks that
differ from a given one in a single feature cost two matrix products, and not D predictions.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpuxai.core.evaluator import Game
from gpuxai.estimation.regression import Design, pad, valid_flags

AMOUNTS = ("gaussian", "second_gaussian", "linear", "quadratic", "edge", "noise")  # the scales that are variances

_OFFSET_SCALE = 0.5  # from a feature's offset to the change in its log relevance
_LEAST_NOISE = 3e-4  # keeps the covariance positive definite in float32
_LEAST_EDGE_WEIGHT = 1e-12  # a floor for their total, which is zero if an input has no neighbours
_MOST_DECAY = 16.0  # of either kind; it keeps every exponent within float32's range


@dataclass(frozen=True)
class TrainingSet:
    """The masks that a process is fitted to, for G inputs padded to one shape."""

    masks: Tensor  # [G, N, D] bool
    valid_rows: Tensor  # [G, N] bool: not padding
    valid_features: Tensor  # [G, D] bool: not padding
    edges: Tensor  # [G, E, 2]: the indices of each two neighbouring features
    valid_edges: Tensor  # [G, E] bool: not padding
    noise: Tensor  # [G, N]: each row's relative noise variance, in the precision that the process is to use

    @property
    def dtype(self) -> torch.dtype:
        """The precision in which the whole process computes. `of` chooses it, and `noise` carries it."""
        return self.noise.dtype

    @staticmethod
    def of(games: Sequence[Game], design: Design, noise: Tensor) -> "TrainingSet":
        """The first N rows of a design, where `noise` is `[G, N]` float64."""
        edges_by_game = []
        for game in games:
            edges = game.features.geometry.neighbour_pairs
            if edges is None:
                edges = torch.zeros((0, 2), dtype=torch.long)
            edges_by_game.append(edges)
        # On the CPU float32 is precise enough, and faster. CUDA needs float64, since a program may have turned its
        # float32 products into TensorFloat-32, which is too coarse to factorise.
        process_dtype = torch.float64 if noise.is_cuda else torch.float32
        n_rows = noise.shape[1]
        return TrainingSet(
            masks=design.masks[:, :n_rows],
            valid_rows=design.valid_rows[:, :n_rows],
            valid_features=design.valid_features,
            edges=pad(edges_by_game).to(noise.device),
            valid_edges=valid_flags([len(edges) for edges in edges_by_game], noise.device),
            noise=noise.to(process_dtype),
        )

    def signs(self, masks: Tensor) -> Tensor:
        """Any masks `[G, B, D]` of these inputs as +1 for kept, -1 for hidden, and 0 for padding."""
        is_valid = self.valid_features[:, None].to(self.dtype)
        return masks.view(torch.uint8).to(self.dtype).mul_(2).sub_(is_valid)

    def at_edges(self, by_feature: Tensor) -> tuple[Tensor, Tensor]:
        """From `[G, B, D]` to the entries of each edge's first feature and of its second, both `[G, B, E]`."""
        first, second = self.edges[:, None].expand(*by_feature.shape[:2], -1, -1).unbind(3)
        return by_feature.gather(2, first), by_feature.gather(2, second)

    def sum_at_features(self, to_first: Tensor, to_second: Tensor) -> Tensor:
        """The reverse of `at_edges`: from two of `[G, B, E]` to each feature's sum over its edges, `[G, B, D]`."""
        first, second = self.edges[:, None].expand(*to_first.shape[:2], -1, -1).unbind(3)
        sums = to_first.new_zeros((*to_first.shape[:2], self.valid_features.shape[1]))
        return sums.scatter_add_(2, first, to_first).scatter_add_(2, second, to_second)


class Hyperparameters(NamedTuple):
    """Those of G covariances. A covariance has the terms whose scales are named."""

    log_scales: Mapping[str, Tensor]  # each [G, 1, 1]
    relevance_guess: Tensor  # [G, 1, D]: a first guess at each feature's log relevance
    local_guess: Tensor  # [G, 1, D]: the same, averaged with the feature's neighbours
    offsets: Tensor  # [G, 1, D]: what was learnt of each feature beyond those

    def scale(self, name: str) -> Tensor:
        return self.log_scales[name].exp()

    def select(self, part: slice) -> "Hyperparameters":
        log_scales = {name: values[part] for name, values in self.log_scales.items()}
        return Hyperparameters(log_scales, self.relevance_guess[part], self.local_guess[part], self.offsets[part])


class Covariance:
    """The covariance of any masks with N fixed ones, without its constant 1. It is differentiable.

    Several covariances may share one input's masks. The training set and all signs then have a G of 1.

    Args:
        fixed: the signs `[G, N, D]` of masks from `training`, all of them or a minibatch.
    """

    def __init__(self, hyperparameters: Hyperparameters, training: TrainingSet, fixed: Tensor) -> None:
        scale = hyperparameters.scale
        log_relevance = (
            scale("guess_strength") * hyperparameters.relevance_guess
            + scale("local_guess_strength") * hyperparameters.local_guess
            + _OFFSET_SCALE * hyperparameters.offsets
        )

        def relevance(power: Tensor | float) -> Tensor:
            """That power of w, scaled to sum to 1, `[G, 1, D]`."""
            return (power * log_relevance).masked_fill(~training.valid_features[:, None], -torch.inf).softmax(2)

        self._terms: list[_Gaussian | _Polynomial | _Edge] = []
        for name in ("gaussian", "second_gaussian"):
            if name in hyperparameters.log_scales:
                decays = scale(f"{name}_decay").clamp_max(_MOST_DECAY) * relevance(scale(f"{name}_power"))
                size_decay = scale(f"{name}_size_decay").clamp_max(_MOST_DECAY)
                size_weights = size_decay.sqrt() * relevance(scale(f"{name}_size_power"))
                self._terms.append(_Gaussian(fixed, hyperparameters.log_scales[name], decays, size_weights))
        if "linear" in hyperparameters.log_scales:
            self._terms.append(_Polynomial(fixed, relevance(2.0), scale("linear"), scale("quadratic")))
        if "edge" in hyperparameters.log_scales and training.edges.shape[1]:
            weights = torch.mul(*training.at_edges(relevance(1.0))) * training.valid_edges[:, None]
            weights = weights / weights.sum(2, keepdim=True).clamp_min(_LEAST_EDGE_WEIGHT)
            self._terms.append(_Edge(fixed, scale("edge") * weights, training))
        self._fixed = fixed
        self._noise_scale = scale("noise")[:, 0]

    def __call__(self, signs: Tensor) -> Tensor:
        """From the signs of B masks to `[G, B, N]`."""
        covariance = self._terms[0](signs)
        for term in self._terms[1:]:
            covariance = covariance + term(signs)
        return covariance

    def of_observations(self, noise: Tensor, valid_rows: Tensor) -> Tensor:
        """The whole covariance `[G, N, N]` of the fixed masks' outputs, with its constant, and noise on its diagonal.

        `noise` and `valid_rows` are `[G, N]`. A padded row is independent of all others, and so changes nothing.
        """
        is_valid = valid_rows.to(noise.dtype)
        covariance = (self(self._fixed) + 1) * (is_valid[:, :, None] * is_valid[:, None])
        covariance.diagonal(dim1=1, dim2=2).add_(self.noise_variance(noise))
        return covariance

    def noise_variance(self, noise: Tensor) -> Tensor:
        """The variance `[G, N]` of what the process cannot explain, from each row's relative one."""
        return self._noise_scale * noise + _LEAST_NOISE

    def times_with_flips(self, signs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """`self(signs) @ weights`, `[G, B, P]`, and the same with each feature flipped in turn, `[G, B, P, D]`."""
        product, flipped = self._terms[0].times_with_flips(signs, weights)
        for term in self._terms[1:]:
            term_product, term_flipped = term.times_with_flips(signs, weights)
            product += term_product
            flipped += term_flipped
        return product, flipped


class _Gaussian:
    """amount·exp(-Σ decaysⱼ·(1 - sⱼ·s'ⱼ) - (u - u')²), where u = Σ size_weightsⱼ·sⱼ.

    Expanding the square gives exp(s·slopes' + offset' - u²), in which slopes' and offset' depend only on s'.
    """

    def __init__(self, fixed: Tensor, log_amount: Tensor, decays: Tensor, size_weights: Tensor) -> None:
        self._size_weights = size_weights  # [G, 1, D]
        fixed_sizes = fixed @ size_weights.mT  # [G, N, 1]: u'
        self._slopes = decays * fixed + 2 * fixed_sizes * size_weights  # [G, N, D]
        self._offsets = log_amount - decays.sum(2, keepdim=True) - fixed_sizes.mT.square()  # [G, 1, N]

    def __call__(self, signs: Tensor) -> Tensor:
        sizes = signs @ self._size_weights.mT
        return (signs @ self._slopes.mT).add_(self._offsets).sub_(sizes.square()).exp_()

    @functools.cached_property
    def _factors_if_hidden(self) -> Tensor:
        return (2 * self._slopes).exp_()

    @functools.cached_property
    def _factors_if_kept(self) -> Tensor:
        return self._factors_if_hidden.reciprocal()

    def times_with_flips(self, signs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Flipping feature j multiplies the covariance by exp(-2·sⱼ·slopes'ⱼ), and by the change in exp(-u²)."""
        covariance = self(signs)
        terms = _by_column(covariance, weights)
        if_hidden = _sum_over_fixed(terms, self._factors_if_hidden)
        if_kept = _sum_over_fixed(terms, self._factors_if_kept)
        flipped = torch.where(signs[:, :, None] > 0, if_kept, if_hidden)

        sizes = signs @ self._size_weights.mT  # [G, B, 1]
        steps = 2 * signs * self._size_weights  # [G, B, D]: by which u falls
        size_factors = (2 * sizes - steps).mul_(steps).exp_()
        return covariance @ weights, flipped.mul_(size_factors[:, :, None])


class _Polynomial:
    """a·linear + b·linear²."""

    def __init__(self, fixed: Tensor, shares: Tensor, linear_amount: Tensor, quadratic_amount: Tensor) -> None:
        self._weighted = fixed * shares  # [G, N, D]
        self._a = linear_amount
        self._b = quadratic_amount

    def __call__(self, signs: Tensor) -> Tensor:
        linear = signs @ self._weighted.mT
        return linear * torch.addcmul(self._a, linear, self._b)

    def times_with_flips(self, signs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Flipping feature j takes a step of 2·sⱼ·weighted'ⱼ off `linear`. Its Taylor series ends at the square."""
        linear = signs @ self._weighted.mT
        product = self(signs) @ weights
        derivative = torch.addcmul(self._a, linear, 2 * self._b)
        first_order = -2 * signs[:, :, None] * _sum_over_fixed(_by_column(derivative, weights), self._weighted)
        second_order = 4 * self._b * (weights.mT @ self._weighted.square())  # [G, P, D]
        return product, first_order.add_(second_order[:, None]).add_(product[..., None])


class _Edge:
    def __init__(self, fixed: Tensor, amounts: Tensor, training: TrainingSet) -> None:
        self._training = training
        self._weighted = (self._edge_signs(fixed) * amounts).mT  # [G, E, N]

    def _edge_signs(self, signs: Tensor) -> Tensor:
        return torch.mul(*self._training.at_edges(signs))

    def __call__(self, signs: Tensor) -> Tensor:
        return self._edge_signs(signs) @ self._weighted

    def times_with_flips(self, signs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Flipping a feature reverses the part of each edge that it is on."""
        slopes = self._weighted @ weights  # [G, E, P]
        parts = self._edge_signs(signs)[:, :, None] * slopes.mT[:, None]  # [G, B, P, E]
        product = parts.sum(3)
        rows = parts.flatten(1, 2)
        by_feature = torch.unflatten(self._training.sum_at_features(rows, rows), 1, parts.shape[1:3])
        return product, product[..., None] - 2 * by_feature


def _by_column(covariance: Tensor, weights: Tensor) -> Tensor:
    """The terms `[G, B, P, N]` of the product of `[G, B, N]` and `[G, N, P]`."""
    return covariance[:, :, None] * weights.mT.contiguous()[:, None]


def _sum_over_fixed(terms: Tensor, factors: Tensor) -> Tensor:
    """From `[G, B, P, N]` and `[G, N, D]` to `[G, B, P, D]`, as one matrix product."""
    return torch.unflatten(terms.flatten(1, 2) @ factors, 1, terms.shape[1:3])
