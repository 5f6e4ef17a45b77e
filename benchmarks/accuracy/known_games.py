"""Games of any size whose SHAP, LIME and Banzhaf values are known exactly.

Each is a sum of parts that read a few features. A part is enumerated and written as a sum of ANDs, its Möbius
transform, and the values of an AND have a closed form.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.estimation.sampling import MaskDistribution

MOST_FEATURES_PER_PART = 12


def all_masks(n_features: int) -> Tensor:
    """`[2^D, D]` float64. Row i keeps the features whose bits are set in i."""
    return (torch.arange(1 << n_features)[:, None] >> torch.arange(n_features) & 1).double()


@dataclass(frozen=True)
class KnownGame:
    """The sum of its parts. Each is the indices of B features, and an output for each of their `[2^B]` masks."""

    n_features: int
    parts: list[tuple[Tensor, Tensor]]

    def __call__(self, masks: Tensor) -> Tensor:
        outputs = torch.zeros(len(masks), dtype=torch.float64)
        for features, table in self.parts:
            outputs += table[(masks[:, features].long() << torch.arange(len(features))).sum(1)]
        return outputs

    def values(self, distribution: MaskDistribution) -> Tensor:
        """The fit `[D]` that an unlimited budget would give."""
        if distribution.constrained:
            return self.shapley_values()
        size_weights = torch.from_numpy(distribution.size_weights(self.n_features))
        # all_kept[r] is the chance that r given features are all kept.
        steps = torch.arange(MOST_FEATURES_PER_PART + 1.0, dtype=torch.float64)[:, None]
        next_kept = (torch.arange(self.n_features + 1) - steps) / (self.n_features - steps).clamp_min(1)
        all_kept = torch.cat([torch.ones(1), next_kept.cumprod(0) @ size_weights])

        covariances = torch.zeros(self.n_features, dtype=torch.float64)  # of each feature with the output
        for features, table in self.parts:
            members, amounts = _as_ands(table)
            orders = members.sum(1).long()
            covariances += amounts @ (all_kept[orders + 1] - all_kept[1] * all_kept[orders])
            covariances[features] += (amounts * (all_kept[orders] - all_kept[orders + 1])) @ members
        gram = all_kept[2] - all_kept[1] ** 2 + (all_kept[1] - all_kept[2]) * torch.eye(self.n_features).double()
        values: Tensor = torch.linalg.solve(gram, covariances)
        return values

    def mean_effects(self, keep_chances: Tensor) -> Tensor:
        """How much more the game gives with each feature kept than hidden, if all are kept by these chances `[D]`."""
        effects = torch.zeros(self.n_features, dtype=torch.float64)
        for features, table in self.parts:
            members, amounts = _as_ands(table)
            chances = keep_chances[features]
            effects[features] += (amounts * (chances**members).prod(1)) @ members / chances
        return effects

    def shapley_values(self) -> Tensor:
        values = torch.zeros(self.n_features, dtype=torch.float64)
        for features, table in self.parts:
            members, amounts = _as_ands(table)
            values[features] += (amounts / members.sum(1).clamp_min(1)) @ members
        return values


def _as_ands(table: Tensor) -> tuple[Tensor, Tensor]:
    """A part as a sum of ANDs: the features of each, `[2^B, B]`, and its amount, `[2^B]`."""
    n_features = len(table).bit_length() - 1
    amounts = table.clone()
    for feature in range(n_features):
        hidden, kept = amounts.view(-1, 2, 1 << feature).unbind(1)
        kept -= hidden
    return all_masks(n_features), amounts


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def _sparse_ands(z: Tensor) -> Tensor:
    orders = torch.randint(3, 7, (3,)).tolist()
    return torch.stack([z[:, torch.randperm(z.shape[1])[:order]].prod(1) for order in orders], 1) @ (2 * _normal(3))


def _sigmoid(z: Tensor, threshold: float) -> Tensor:
    weights = _normal(z.shape[1]).square()
    return torch.sigmoid(10 * (z @ weights / weights.sum() - threshold))


# Each family is a part's outputs for its masks z `[2^B, B]`, and whether such parts cover all the features.
FAMILIES: dict[str, tuple[Callable[[Tensor], Tensor], bool]] = {
    "additive with noise": (lambda z: z @ _normal(z.shape[1]) + 0.3 * _normal(len(z)), True),
    "pairwise": (lambda z: (z @ _normal(z.shape[1], z.shape[1]) * z).sum(1), True),
    "sparse high-order": (lambda z: z @ _normal(z.shape[1]) + _sparse_ands(z), False),
    "sigmoid": (lambda z: _sigmoid(z, 0.5), True),
    "saturated sigmoid": (lambda z: _sigmoid(z, 0.9), False),
    "max": (lambda z: (z * _normal(z.shape[1]).exp()).amax(1), False),
    "majority of 3": (lambda z: (z[:, :3].sum(1) >= 2).double(), False),
    "AND of 3": (lambda z: z[:, :3].prod(1), False),
    "AND of 8": (lambda z: z[:, :8].prod(1), False),
    "exponential": (lambda z: (z @ _normal(z.shape[1])).exp(), False),
    "heavy-tailed noise": (lambda z: z @ _normal(z.shape[1]) + (1.5 * _normal(len(z))).exp(), True),
}


def known_game(family: str, n_features: int, seed: int) -> KnownGame:
    """A random game of one of the `FAMILIES`."""
    part, covers_all = FAMILIES[family]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        blocks = torch.randperm(n_features).split(MOST_FEATURES_PER_PART)
        if not covers_all:
            blocks = blocks[:1]
        return KnownGame(n_features, [(block, part(all_masks(len(block)))) for block in blocks])
