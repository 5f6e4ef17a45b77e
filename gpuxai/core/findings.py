"""What a method can find beyond one value per feature: a rule, a small tree, and pairs that act together.

A method knows only the active features, those that its masks cover, and leaves the `conditions` empty. `named` takes
`active`, each one's index among all the features, and `labels`, those of all. It renumbers and fills in the conditions.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor


class Rule(NamedTuple):
    """If these features are kept, the model's decision stands, with the given precision."""

    features: tuple[int, ...]  # in the order in which they were added
    precision: float  # how often the decision stood, on fresh samples that the search did not use
    bound: float  # the true precision is at least this, with the method's confidence
    coverage: float  # the share of the neighbourhood, or of a table's background, to which the rule applies
    wanted: float  # the precision that was asked for
    outcome: str = ""
    conditions: tuple[str, ...] = ()

    @property
    def found(self) -> bool:
        """Whether the bound reaches what was asked for. If not, this is only the best rule that the budget found."""
        return self.bound >= self.wanted

    def named(self, active: Sequence[int], labels: Sequence[str]) -> "Rule":
        return _named(self, active, labels)


class Interaction(NamedTuple):
    """How much more two features do together than apart: v(both) - v(first) - v(second) + v(neither), on average."""

    features: tuple[int, ...]
    value: float
    stderr: float
    conditions: tuple[str, ...] = ()

    def named(self, active: Sequence[int], labels: Sequence[str]) -> "Interaction":
        return _named(self, active, labels)


class Leaf(NamedTuple):
    """The masks that keep or hide some features as `kept` says."""

    features: tuple[int, ...]  # from the root down
    kept: tuple[bool, ...]
    value: float  # the weighted mean output
    share: float  # of the neighbourhood's weight
    conditions: tuple[str, ...] = ()


class LocalTree(NamedTuple):
    """A decision tree over masks. The first leaf is that of the input itself."""

    leaves: tuple[Leaf, ...]
    fidelity: float  # weighted R², on masks that were held out unless all were evaluated

    def predict(self, masks: Tensor) -> Tensor:
        """From `[M, D]` bool to `[M]` float64."""
        outputs = torch.zeros(len(masks), dtype=torch.float64, device=masks.device)
        for leaf in self.leaves:
            kept = torch.tensor(leaf.kept, dtype=torch.bool, device=masks.device)
            in_leaf = (masks[:, list(leaf.features)] == kept).all(1)
            outputs.masked_fill_(in_leaf, leaf.value)
        return outputs

    def named(self, active: Sequence[int], labels: Sequence[str]) -> "LocalTree":
        return self._replace(leaves=tuple(_named(leaf, active, labels) for leaf in self.leaves))


_Finding = TypeVar("_Finding", Rule, Interaction, Leaf)


def _named(finding: _Finding, active: Sequence[int], labels: Sequence[str]) -> _Finding:
    features = tuple(active[feature] for feature in finding.features)
    conditions = tuple(labels[feature] for feature in features)
    return finding._replace(features=features, conditions=conditions)
