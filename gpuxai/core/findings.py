"""What a method can find beyond one value per feature: a rule, a small tree, and pairs that act together.

Methods leave the `conditions` empty. `named` fills them in, and moves each feature to its place in the explanation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    """If these features are kept, the model's decision stands, with the given precision."""

    features: tuple[int, ...]  # in the order in which they were added
    precision: float  # how often the decision stood, on fresh samples that played no part in the search
    bound: float  # the true precision is at least this, with the method's confidence
    coverage: float  # the share of the neighbourhood, or of a table's background, to which the rule applies
    wanted: float  # the precision that was asked for
    outcome: str = ""
    conditions: tuple[str, ...] = ()

    @property
    def found(self) -> bool:
        """Whether the bound reaches what was asked for. If not, this is only the best rule that the budget found."""
        return self.bound >= self.wanted

    def named(self, places: Sequence[int], labels: Sequence[str]) -> "Rule":
        features = tuple(places[feature] for feature in self.features)
        return self._replace(features=features, conditions=tuple(labels[feature] for feature in features))


class Interaction(NamedTuple):
    """How much more two features do together than apart: v(both) - v(first) - v(second) + v(neither), on average."""

    features: tuple[int, ...]
    value: float
    stderr: float
    conditions: tuple[str, ...] = ()

    def named(self, places: Sequence[int], labels: Sequence[str]) -> "Interaction":
        features = tuple(places[feature] for feature in self.features)
        return self._replace(features=features, conditions=tuple(labels[feature] for feature in features))


class Leaf(NamedTuple):
    features: tuple[int, ...]  # from the root down
    kept: tuple[bool, ...]
    value: float  # the weighted mean output
    share: float  # of the neighbourhood's weight
    conditions: tuple[str, ...] = ()


class LocalTree(NamedTuple):
    """A decision tree over masks. The first leaf is that of the input itself."""

    leaves: tuple[Leaf, ...]
    fidelity: float  # weighted R², on masks that were held out unless all were played

    def predict(self, masks: Tensor) -> Tensor:
        """From `[M, D]` bool to `[M]` float64."""
        outputs = torch.zeros(len(masks), dtype=torch.float64, device=masks.device)
        for leaf in self.leaves:
            kept = torch.tensor(leaf.kept, dtype=torch.bool, device=masks.device)
            outputs.masked_fill_((masks[:, list(leaf.features)] == kept).all(1), leaf.value)
        return outputs

    def named(self, places: Sequence[int], labels: Sequence[str]) -> "LocalTree":
        leaves = (leaf._replace(features=tuple(places[feature] for feature in leaf.features)) for leaf in self.leaves)
        return self._replace(
            leaves=tuple(one._replace(conditions=tuple(labels[f] for f in one.features)) for one in leaves)
        )
