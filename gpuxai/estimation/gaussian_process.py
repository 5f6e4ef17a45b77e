"""A Gaussian process over masks, fitted to G inputs at once. Nothing here waits for the device.

With signs s = 2z - 1 and a learnt relevance w per feature, its covariance is built from four similarities:
the linear one, that of products of neighbours, that of the masks' sizes, and a product over all features.
docs/estimators.md gives the formula.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.core.evaluator import Game
from gpuxai.estimation.regression import Design, pad

_STEPS = 12
_ROWS_PER_STEP = 320
_RATE = 0.32
_LEAST_NOISE = 3e-4  # keeps a float32 factorisation sound

# The logarithm of each shared parameter before learning, for outputs of unit variance.
_START = {
    "linear": -2.5,
    "quadratic": -3.5,
    "linear_by_size": -2.0,
    "pairs": -3.5,
    "pairs_by_size": -3.0,
    "pairs_by_linear": -3.0,
    "product": -1.5,
    "product_decay": 0.5,
    "size_decay": 1.0,
    "noise": -4.0,
    "relevance": -0.4,
}


@dataclass(frozen=True)
class Data:
    """What a process is fitted to. Padding is false in `rows`, `features` and `edges`."""

    masks: Tensor  # [G, N, D] bool, in complementary pairs
    rows: Tensor  # [G, N] bool
    features: Tensor  # [G, D] bool
    neighbours: Tensor  # [G, E, 2]
    edges: Tensor  # [G, E] bool
    noise: Tensor  # [G, N]: each row's relative noise, in the dtype to compute in

    @staticmethod
    def of(games: Sequence[Game], design: Design, noise: Tensor) -> "Data":
        """The first rows of a design, as many as `noise` has."""
        none = torch.zeros((0, 2), dtype=torch.long)
        neighbours = [game.features.geometry.neighbour_pairs for game in games]
        neighbours = [none if pairs is None else pairs for pairs in neighbours]
        return Data(
            masks=design.masks[:, : noise.shape[1]],
            rows=design.real_rows[:, : noise.shape[1]],
            features=design.real_features,
            neighbours=pad(neighbours).to(noise.device),
            edges=pad([torch.ones(len(pairs), dtype=torch.bool) for pairs in neighbours]).to(noise.device),
            # On CUDA a program may have turned float32 products into TensorFloat-32, too coarse to factorise.
            noise=noise if noise.is_cuda else noise.float(),
        )


@dataclass(frozen=True)
class _Points:
    signs: Tensor  # [G, N, D]
    products: Tensor  # [G, N, E]
    sizes: Tensor  # [G, N, 1], from -1 to 1

    def __getitem__(self, rows: slice) -> "_Points":
        return _Points(self.signs[:, rows], self.products[:, rows], self.sizes[:, rows])

    @staticmethod
    def of(masks: Tensor, data: Data) -> "_Points":
        active = data.features[:, None].to(data.noise.dtype)
        signs = masks.view(torch.uint8).to(active.dtype).mul_(2).sub_(active)
        one, other = (signs.gather(2, end[:, None].expand(-1, masks.shape[1], -1)) for end in data.neighbours.unbind(2))
        return _Points(signs, one.mul_(other), signs.sum(2, keepdim=True) / active.sum(2, keepdim=True))


class _Kernel:
    """The covariance with fixed points, under one setting of the parameters `[G, shared + D]`."""

    def __init__(self, parameters: Tensor, hint: Tensor, data: Data, points: _Points) -> None:
        shared, own = parameters.split([len(_START), hint.shape[1]], 1)
        self._scale = scale = dict(zip(_START, shared.exp()[:, :, None, None].unbind(1), strict=True))
        score = (scale["relevance"][:, 0] * hint + 0.5 * own).masked_fill(~data.features, -torch.inf)
        relevance = score.softmax(1)
        edge = (
            relevance.gather(1, data.neighbours[:, :, 0]) * relevance.gather(1, data.neighbours[:, :, 1]) * data.edges
        )
        self._linear = (points.signs * (2 * score).softmax(1)[:, None]).mT
        self._product = (points.signs * (relevance[:, None] * scale["product_decay"])).mT
        self._pairs = (points.products * (edge / edge.sum(1, keepdim=True).clamp_min(1e-12))[:, None]).mT
        self._offset = scale["product"].log() - scale["product_decay"]
        self._stretch = scale["size_decay"].sqrt()
        self._sizes = points.sizes.mT * self._stretch

    def __call__(self, points: _Points) -> Tensor:
        """`[G, given, fixed]`, less the constant 1 that stands for the unknown mean."""
        scale = self._scale
        linear = points.signs @ self._linear
        gap = points.sizes * self._stretch - self._sizes
        size = (-(gap * gap)).exp()
        by_size = scale["linear_by_size"] * size
        on_linear = torch.addcmul(by_size + scale["linear"], linear, scale["quadratic"])
        on_pairs = torch.addcmul(scale["pairs"], size, scale["pairs_by_size"]).addcmul_(
            linear, scale["pairs_by_linear"]
        )
        product = torch.baddbmm(self._offset, points.signs, self._product).exp()
        return product.add(by_size).addcmul_(linear, on_linear).addcmul_(points.products @ self._pairs, on_pairs)

    def with_noise(self, points: _Points, noise: Tensor, rows: Tensor) -> Tensor:
        """The covariance of the fixed points' observations. Padding is independent of everything."""
        # In blocks, since each term of the sum is as large as the result.
        covariance = noise.new_empty((*rows.shape, rows.shape[1]))
        for block in (slice(start, start + _ROWS_PER_STEP) for start in range(0, rows.shape[1], _ROWS_PER_STEP)):
            covariance[:, block] = (self(points[block]) + 1) * (rows[:, block, None] & rows[:, None])
        covariance.diagonal(dim1=1, dim2=2).add_(self._scale["noise"][:, 0] * noise + _LEAST_NOISE)
        return covariance


def _invert(matrix: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A covariance's inverse, that times `columns`, and whether it had one, `[G]`. `matrix` is overwritten."""
    factor, info = torch.linalg.cholesky_ex(matrix)
    # By substitution: in float32, a product with the inverse is off by more than the error bars of an easy game.
    solved = torch.linalg.solve_triangular(
        factor.mT, torch.linalg.solve_triangular(factor, columns, upper=False), upper=True
    )
    root = matrix.mT.zero_()  # by columns, as LAPACK works, or it would be copied
    root.diagonal(dim1=1, dim2=2).fill_(1)
    torch.linalg.solve_triangular(factor, root, upper=False, out=root)
    return torch.bmm(root.mT, root, out=factor.mT), solved, info == 0


def _centre(columns: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    mean = (columns * rows[:, :, None]).sum(1, keepdim=True) / rows.sum(1)[:, None, None]
    return (columns - mean) * rows[:, :, None], mean


def _hint(data: Data, guides: Tensor) -> Tensor:
    """A first guess at each feature's log relevance, from the size of its ridge coefficients, `[G, D]`."""
    signs = _Points.of(data.masks, data).signs
    design = torch.cat([signs, torch.ones_like(signs[:, :, :1])], 2)
    weighted = (design * (data.rows / data.noise)[:, :, None]).mT
    gram = weighted @ design
    gram.diagonal(dim1=1, dim2=2).add_(3)
    size = _invert(gram, weighted @ guides)[1][:, :-1].norm(dim=2)
    return torch.log(size + 0.3 * size.sum(1, keepdim=True) / data.features.sum(1, keepdim=True) + 1e-9)


def _learn(data: Data, guides: Tensor, hint: Tensor) -> Tensor:
    """Adam on the marginal likelihood of `guides` `[G, N, C]`, over successive runs of rows."""
    start = torch.tensor(list(_START.values()), dtype=hint.dtype).to(hint.device)
    parameters = torch.cat([start.expand(len(hint), -1), torch.zeros_like(hint)], 1)
    count = data.rows.sum(1, keepdim=True)
    offsets = torch.arange(min(_ROWS_PER_STEP, data.rows.shape[1]), device=hint.device)
    rows = offsets < count
    prior = torch.cat([torch.zeros_like(start), torch.ones_like(hint[0])]) * rows.sum(1, keepdim=True) / count
    mean, square = torch.zeros_like(parameters), torch.zeros_like(parameters)
    for step in range(1, _STEPS + 1):
        chosen = ((step - 1) * _ROWS_PER_STEP + offsets) % count
        points = _Points.of(data.masks.take_along_dim(chosen[:, :, None], 1), data)
        with torch.enable_grad():
            trial = parameters.clone().requires_grad_()
            covariance = _Kernel(trial, hint, data, points).with_noise(points, data.noise.gather(1, chosen), rows)
        observed = guides.take_along_dim(chosen[:, :, None], 1) * rows[:, :, None]
        inverse, solved, _ = _invert(covariance.detach(), observed)
        # The likelihood's gradient in the covariance has a closed form, which spares autograd the factorisation.
        slope = 0.5 * (inverse - solved @ solved.mT) * rows[:, :, None]
        gradient = torch.autograd.grad(covariance, trial, slope)[0].nan_to_num(0, 0, 0) + prior * parameters
        mean.lerp_(gradient, 0.2)
        square.lerp_(gradient * gradient, 0.05)
        rate = _RATE * min(1, 2 * (_STEPS + 1 - step) / _STEPS) / (1 - 0.8**step)
        parameters = parameters.addcdiv(mean, (square / (1 - 0.95**step)).sqrt() + 0.01, value=-rate)
    return parameters


class Process:
    """The posterior mean of `columns` `[G, N, L]`, which share one covariance and so one factorisation.

    The covariance is learnt on `guides` `[G, N, C]`, each counting by its share of `importance` `[G, C]`.
    """

    def __init__(self, data: Data, guides: Tensor, importance: Tensor, columns: Tensor) -> None:
        self._data = data
        guides = _centre(guides, data.rows)[0]
        variance = guides.square().sum(1, keepdim=True) / data.rows.sum(1)[:, None, None]
        importance = importance[:, None] * (variance > 0)
        importance = importance / importance.sum(2, keepdim=True).clamp_min(1e-300)
        guides = (guides * (importance / variance.clamp_min(1e-300)).sqrt()).to(data.noise.dtype)
        hint = _hint(data, guides)
        points = _Points.of(data.masks, data)
        self._kernel = _Kernel(_learn(data, guides, hint), hint, data, points)

        centred, mean = _centre(columns, data.rows)
        self._unit = centred.abs().amax(1, keepdim=True).clamp_min(1e-300)  # outputs may be far outside float32
        covariance = self._kernel.with_noise(points, data.noise, data.rows)
        inverse, self._weights, self.sound = _invert(covariance, (centred / self._unit).to(covariance.dtype))
        self._mean = mean + self._weights.sum(1, keepdim=True) * self._unit

        # Leaving a pair out solves with its 2 by 2 block of the inverse.
        first, second = inverse.diagonal(dim1=1, dim2=2)[:, :, None].unflatten(1, (-1, 2)).unbind(2)
        cross = inverse.diagonal(1, 1, 2)[:, ::2, None]
        one, other = self._weights[:, ::2], self._weights[:, 1::2]
        misses = torch.stack([second * one - cross * other, first * other - cross * one], 2)
        self.held_out = columns - (misses / (first * second - cross * cross)[:, :, None]).flatten(1, 2) * self._unit

    def predict(self, masks: Tensor) -> Tensor:
        """From `[G, B, D]` to `[G, B, L]`, in float64."""
        return torch.addcmul(self._mean, self._kernel(_Points.of(masks, self._data)) @ self._weights, self._unit)
