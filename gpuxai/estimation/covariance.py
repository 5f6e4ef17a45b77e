"""The covariance function of the surrogate's Gaussian process: how alike it expects two masks' outputs to be.

The package's docstring has the key to the shapes. An edge (i, j) here joins two neighbouring features.

Write each mask as signs s, +1 for kept and -1 for hidden, and let w be the features' learnt relevances, which sum
to 1. Four similarities between masks s and s' each describe one kind of game:

    linear  = Σ wⱼ²·sⱼ·s'ⱼ / Σ wⱼ²                         features add up
    edge    = Σ wᵢ·wⱼ·sᵢ·sⱼ·s'ᵢ·s'ⱼ / Σ wᵢ·wⱼ, over edges   neighbours act together
    size    = exp(-size_decay·(mean s - mean s')²)         the output depends smoothly on how much is kept
    product = exp(product_decay·Σ wⱼ·(sⱼ·s'ⱼ - 1))         anything else: masks that differ little are alike

A sum of covariances models a sum of effects, and a product lets one effect vary with another. The covariance is

    1 + a·linear + b·linear² + c·size·(1 + linear) + edge·(d + e·size + f·linear) + g·product,

where 1 stands for the unknown mean, and a to g are learnt for each input.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.core.evaluator import Game
from gpuxai.estimation.regression import Design, pad, valid_flags

# The hyperparameters that all features share, with the logarithm that each has before learning. These suit outputs
# of unit variance. One more hyperparameter for each feature follows them: an offset to its log relevance.
# The starting values and `_OFFSET_SCALE` are not derived. They are settings of the estimator, which was tuned as a
# whole on four of the accuracy suite's twelve cases (docs/benchmarks.md).
INITIAL_LOG_SCALES = {
    "linear": -2.5,  # a
    "quadratic": -3.5,  # b
    "linear_by_size": -2.0,  # c
    "edge": -3.5,  # d
    "edge_by_size": -3.0,  # e
    "edge_by_linear": -3.0,  # f
    "product": -1.5,  # g
    "product_decay": 0.5,
    "size_decay": 1.0,
    "noise": -4.0,  # the variance of what the process cannot explain
    "guess_strength": -0.4,  # how far the relevances follow the first guess at them
}
_OFFSET_SCALE = 0.5  # the offsets have a standard normal prior, so this is their prior deviation in log relevance
_LEAST_NOISE = 3e-4  # keeps the covariance positive definite in float32
_LEAST_EDGE_WEIGHT = 1e-12  # a floor for their total, which is zero if an input has no neighbours
_BLOCK_ROWS = 320  # of the training covariance at a time, which bounds the memory of its terms


@dataclass(frozen=True)
class TrainingSet:
    """The masks that a process is fitted to, for G inputs padded to one shape."""

    masks: Tensor  # [G, N, D] bool; rows 2i and 2i + 1 are complements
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

    def encode(self, masks: Tensor) -> "EncodedMasks":
        """Any masks `[G, B, D]` of these inputs, as the covariance reads them."""
        is_valid = self.valid_features[:, None].to(self.dtype)  # [G, 1, D]
        signs = masks.view(torch.uint8).to(self.dtype).mul_(2).sub_(is_valid)

        def signs_of(features: Tensor) -> Tensor:
            return signs.gather(2, features[:, None].expand(-1, masks.shape[1], -1))

        first, second = self.edges.unbind(2)
        return EncodedMasks(
            signs=signs,
            edge_signs=signs_of(first).mul_(signs_of(second)),
            sizes=signs.sum(2, keepdim=True) / is_valid.sum(2, keepdim=True),
        )


@dataclass(frozen=True)
class EncodedMasks:
    signs: Tensor  # [G, B, D]: +1 for kept, -1 for hidden, and 0 for padding
    edge_signs: Tensor  # [G, B, E]: the product of the signs of each edge's two features
    sizes: Tensor  # [G, B, 1]: the mean sign, from -1 with none kept to +1 with all kept

    def __getitem__(self, rows: slice) -> "EncodedMasks":
        return EncodedMasks(self.signs[:, rows], self.edge_signs[:, rows], self.sizes[:, rows])


class Covariance:
    """The covariance of any masks with N fixed ones, under one setting of the hyperparameters.

    Everything that depends only on the fixed masks is computed here, once. It is differentiable in `hyperparameters`.

    Args:
        hyperparameters: `[G, len(INITIAL_LOG_SCALES) + D]`, the logarithms of the scales and then the offsets.
        relevance_guess: `[G, D]`, a first guess at each feature's log relevance.
        fixed: masks from `training`, all of them or a minibatch.
    """

    def __init__(
        self, hyperparameters: Tensor, relevance_guess: Tensor, training: TrainingSet, fixed: EncodedMasks
    ) -> None:
        log_scales, offsets = hyperparameters.split([len(INITIAL_LOG_SCALES), relevance_guess.shape[1]], 1)
        scales = dict(zip(INITIAL_LOG_SCALES, log_scales.exp()[:, :, None, None].unbind(1), strict=True))  # [G, 1, 1]
        self._scales = scales
        self._fixed = fixed

        log_relevance = scales["guess_strength"][:, 0] * relevance_guess + _OFFSET_SCALE * offsets
        log_relevance = log_relevance.masked_fill(~training.valid_features, -torch.inf)
        relevance = log_relevance.softmax(1)  # [G, D]: w
        first, second = training.edges.unbind(2)
        edge_relevance = relevance.gather(1, first) * relevance.gather(1, second) * training.valid_edges  # [G, E]

        # The fixed masks' side of each sum, with its weights, so that a similarity is one matrix product.
        squared_relevance = (2 * log_relevance).softmax(1)  # w² / Σ w²
        self._for_linear = (fixed.signs * squared_relevance[:, None]).mT  # [G, D, N]
        self._for_product = (fixed.signs * (relevance[:, None] * scales["product_decay"])).mT  # [G, D, N]
        edge_relevance = edge_relevance / edge_relevance.sum(1, keepdim=True).clamp_min(_LEAST_EDGE_WEIGHT)
        self._for_edge = (fixed.edge_signs * edge_relevance[:, None]).mT  # [G, E, N]
        # As Σ w = 1, g·product = exp(log g - product_decay + product_decay·Σ wⱼ·sⱼ·s'ⱼ).
        self._product_offset = scales["product"].log() - scales["product_decay"]
        self._size_scale = scales["size_decay"].sqrt()
        self._scaled_sizes = fixed.sizes.mT * self._size_scale  # [G, 1, N]

    def __call__(self, masks: EncodedMasks) -> Tensor:
        """The covariance `[G, B, N]` of B masks with the fixed ones, without its constant 1.

        Prediction spends most of its time here, so the terms are grouped to make few passes over `[G, B, N]`:

            g·product + c·size + linear·(c·size + a + b·linear) + edge·(d + e·size + f·linear)
        """
        scales = self._scales
        linear = masks.signs @ self._for_linear
        size_gap = masks.sizes * self._size_scale - self._scaled_sizes
        size = (-(size_gap * size_gap)).exp()
        size_term = scales["linear_by_size"] * size  # c·size
        linear_factor = torch.addcmul(size_term + scales["linear"], linear, scales["quadratic"])
        edge_factor = torch.addcmul(scales["edge"], size, scales["edge_by_size"])
        edge_factor.addcmul_(linear, scales["edge_by_linear"])
        product_term = torch.baddbmm(self._product_offset, masks.signs, self._for_product).exp()  # g·product

        covariance = product_term.add(size_term).addcmul_(linear, linear_factor)
        edge = masks.edge_signs @ self._for_edge
        return covariance.addcmul_(edge, edge_factor)

    def of_observations(self, noise: Tensor, valid_rows: Tensor) -> Tensor:
        """The whole covariance `[G, N, N]` of the fixed masks' outputs, with noise on its diagonal.

        `noise` and `valid_rows` are `[G, N]`. A padded row is independent of all others, and so changes nothing.
        """
        n_inputs, n_rows = valid_rows.shape
        covariance = noise.new_empty((n_inputs, n_rows, n_rows))
        for start in range(0, n_rows, _BLOCK_ROWS):  # in blocks, since each term is as large as the result
            block = slice(start, start + _BLOCK_ROWS)
            both_valid = valid_rows[:, block, None] & valid_rows[:, None]
            covariance[:, block] = (self(self._fixed[block]) + 1) * both_valid
        covariance.diagonal(dim1=1, dim2=2).add_(self._scales["noise"][:, 0] * noise + _LEAST_NOISE)
        return covariance
