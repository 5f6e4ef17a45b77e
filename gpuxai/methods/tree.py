"""TreeSHAP. N counts rows to explain, D their features, and C the ensemble's outputs."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gpuxai.core.attribution import Attribution, Units
from gpuxai.core.evaluator import Evaluator
from gpuxai.core.features import Features
from gpuxai.core.method import BatchedMethod, Budgets, Needs, SamplingOptions
from gpuxai.core.trees import DecisionTree, Floats, Indices, TreeContext, TreeRows
from gpuxai.estimation.tree_levels import Levels
from gpuxai.estimation.tree_shap import blocks, interventional_values, path_dependent_values

# How near the margins, through a link, must come to the model's scores: a share of their size, and an amount.
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-5
_LEAST_ROUNDING = 1e-9  # of the margins' size, for the rounding in the values themselves


@dataclass(frozen=True, kw_only=True)
class Tree(BatchedMethod):
    """The exact Shapley values of a tree ensemble's own output: a forest's probability, or a booster's margin.

    Args:
        background: hide columns behind the background, as "shap" does. Otherwise a hidden column follows the
            training rows down the trees, which is faster than a large background and answers another question.
    """

    background: bool = True

    name = "tree"

    def requirements(self) -> Needs:
        return Needs(reads="trees")

    def budgets(self, features: Features) -> Budgets:
        """The model is called only on the two ends, to settle the targets."""
        return Budgets(least=2, default=2, most=2)

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        games = evaluator.games
        features = games[0].features
        if features.column_features is None:
            raise ValueError(f"The method {self.name!r} needs a TabularExplainer of a tree ensemble. Use 'shap' here.")
        context = evaluator.trees()

        # A binary booster has one margin, which is the second class's. The first class's is its negative.
        output_of = list(range(context.scores.shape[1]))
        signs = np.ones(len(output_of))
        if context.ensemble.n_outputs == 1 and len(output_of) == 2:
            output_of = [0, 0]
            signs[0] = -1
        elif context.ensemble.n_outputs != len(output_of):
            raise _not_the_sum()

        outputs = [{output_of[target] for target in game.targets} for game in games]
        trees = {output: context.ensemble.trees(output) for output in set().union(*outputs)}
        columns = _columns_split_on(itertools.chain(*trees.values()))
        rows = context.rows(columns)
        background = context.background(columns)
        first_batch = next(background)
        margins = signs * np.concatenate([rows.margins, first_batch.margins[:1]])[:, output_of]
        units = _units_name(margins, context)

        sums = {}
        for output, output_trees in trees.items():
            indices = [index for index, wanted in enumerate(outputs) if output in wanted]
            sums[output] = _SumOfTrees(output, output_trees, indices, rows, columns, features)
        if self.background:
            _hide_behind_background(sums.values(), itertools.chain([first_batch], background), features)
        else:
            for one in sums.values():
                one.follow_training_rows(first_batch)

        attributions = []
        for index, game in enumerate(games):
            terms = np.stack([signs[target] * sums[output_of[target]].terms(index) for target in game.targets])
            attributions.append(_attribution(terms, units, float(margins[index, context.predicted[index]])))
        return attributions


class _SumOfTrees:
    """The values of one output, for the games that explain it."""

    def __init__(
        self,
        output: int,
        trees: Sequence[DecisionTree],
        games: list[int],
        rows: TreeRows,
        columns: Indices,
        features: Features,
    ) -> None:
        assert features.column_features is not None
        column_features = features.column_features.numpy()
        self._output = output
        self._games = games
        self._rows = rows.numbers[games]
        self._margins = rows.margins[games, output]
        self._blocks = [Levels(block, columns, column_features) for block in blocks(trees, len(games))]
        self._values = np.zeros((len(games), features.count))
        self._base = 0.0

        # The model rounds its running total once for each tree.
        self._rounding = max(len(trees) * float(np.finfo(rows.margins.dtype).eps), _LEAST_ROUNDING)
        self._leaf_size = max((float(np.abs(block.value).max()) for block in self._blocks), default=0)
        self._margin_size = float(np.abs(self._margins).max())

    def add_background(self, batch: TreeRows, weights: Floats) -> None:
        for block in self._blocks:
            self._values[:, block.features] += interventional_values(block, self._rows, batch.numbers, weights)
        self._base += float(weights @ batch.margins[:, self._output])
        self._margin_size = max(self._margin_size, float(np.abs(batch.margins[:, self._output]).max()))

    def follow_training_rows(self, batch: TreeRows) -> None:
        """The base is what the values leave of a margin. That of a background row is used, and each row checks it."""
        reference = len(batch.numbers) // 2  # a row proves nothing against itself, and the first is often explained
        rows = np.concatenate([self._rows, batch.numbers[[reference]]])
        values = np.zeros((len(rows), self._values.shape[1]))
        for block in self._blocks:
            values[:, block.features] += path_dependent_values(block, rows)
        self._values = values[:-1]
        self._base = float(batch.margins[reference, self._output] - values[-1].sum())
        self._margin_size = max(self._margin_size, abs(float(batch.margins[reference, self._output])))

    def terms(self, game: int) -> Floats:
        """A game's values and then the base, `[D + 1]`, which must add up to the model's own margin."""
        index = self._games.index(game)
        terms = np.append(self._values[index], self._base)
        allowed = self._rounding * (self._margin_size + self._leaf_size)
        if not abs(terms.sum() - self._margins[index]) <= allowed:
            raise _not_the_sum()
        return terms


def _hide_behind_background(sums: Iterable[_SumOfTrees], batches: Iterable[TreeRows], features: Features) -> None:
    weights = features.backgrounds.shares.numpy()
    for batch in batches:
        batch_weights, weights = np.split(weights, [len(batch.numbers)])
        for one in sums:
            one.add_background(batch, batch_weights)


def _columns_split_on(trees: Iterable[DecisionTree]) -> Indices:
    columns = np.concatenate([tree.column[tree.left >= 0] for tree in trees])
    return np.flatnonzero(np.bincount(columns))


def _attribution(terms: Floats, units: str, predicted_value: float) -> Attribution:
    """One row's attribution, from each target's values and base, `[T, D + 1]`."""
    target_terms = torch.from_numpy(terms)
    values = target_terms[:, :-1]
    return Attribution(
        values=values,
        stderr=torch.zeros_like(values),
        base=target_terms[:, -1],
        constant=torch.zeros(len(terms), dtype=torch.bool),
        estimator="trees",
        stop="enumerated",
        units=Units(name=units, prediction=target_terms.sum(1), predicted_value=predicted_value),
    )


def _units_name(margins: Floats, context: TreeContext) -> str:
    """What the trees add up to, found by the link that takes their margins to the model's own scores."""
    with np.errstate(over="ignore"):
        scores_by_units = {
            context.score_units: margins,
            "log_odds": torch.tensor(margins).sigmoid().numpy(),
            "margin": torch.tensor(margins).softmax(1).numpy(),
            "log output": np.exp(margins),
        }
    # Where the scores saturate, several links come near them. The nearest is the true one.
    errors = {name: np.abs(scores - context.scores).max() for name, scores in scores_by_units.items()}
    name = min(errors, key=errors.__getitem__)
    if not errors[name] <= _RELATIVE_TOLERANCE * np.abs(context.scores).max() + _ABSOLUTE_TOLERANCE:
        raise _not_the_sum()
    if context.output not in ("raw", name):
        raise ValueError(
            f"These trees do not add up to output={context.output!r}, so its values would not be exact. "
            "Leave output out, for the values of what they do add up to; or use 'shap'."
        )
    return name


def _not_the_sum() -> ValueError:
    return ValueError(
        "The trees do not add up to this model's output, so method='tree' would be wrong. It may have an objective, "
        "a first estimator or a kind of split that is not read. Use 'shap'."
    )
