"""Methods, which choose masks and reduce their outputs to one value for each feature."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.checks import as_json
from gpuxai.core.evaluator import Evaluator
from gpuxai.core.features import Features
from gpuxai.core.game_function import GameFunction, SingleGame

UNLIMITED = 1 << 62  # a budget that is never reached


class Budgets(NamedTuple):
    """The masks that a method can work with."""

    least: int
    default: int
    most: int  # more would change nothing


@dataclass(frozen=True)
class SamplingOptions:
    """How much a method may spend, and how it draws."""

    budgets: Sequence[int]  # one per game
    tolerance: float | None
    seed: int


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a method asks of the masker and the engine. They read this, and never the method's class."""

    reads: Literal["outputs", "gradients", "trees"] = "outputs"
    raw_scores: bool = False  # leave out the softmax or other link that `output=` asks for
    own_precision: bool = False  # never use 16-bit arithmetic
    sums_to_difference: bool = False  # its values sum to the prediction minus the output with all hidden
    grid_cells: int | None = None  # an image's features are the cells of a grid, so many along the longer side
    # Where a row's hidden columns come from: the background, the other bins of each column, or one real row.
    # With the last two, the features' neighbourhood is `Bins`.
    table_fill: Literal["background", "bins", "real rows"] = "background"
    backgrounds_apart: bool = False  # it can explain each background by itself, and so takes `Features.differences`
    own_decision: bool = False  # use a classifier's `predict`, if that is known not to follow its greatest score
    score_kind: bool = False  # it asks what the scores mean, even where they are explained as they are
    decision: bool = False  # it reads the "decision" output
    feature_map: Literal["never", "if it pays", "always"] = "never"  # when to look for the "map" output
    margin: float | None = None  # a regressor's decision stands while its output is this near the prediction


class Method(ABC):
    """A way to give each feature a value. Subclass it, and write `attribute`, to add one of your own.

        class LeaveOneOut(gpuxai.Method):
            def attribute(self, game):
                whole = game(torch.ones(1, game.n_features, dtype=torch.bool))
                return (whole - game(~torch.eye(game.n_features, dtype=torch.bool))).T

        explainer.explain(image, LeaveOneOut())

    It then works on every kind of input. Its public attributes are recorded as its options.

    Attributes:
        name: what results call the method; by default the name of the class.

    A subclass may give its own attributes any names but those that this class defines, such as `name` and `budgets`.
    """

    name: ClassVar[str]
    stops_early: ClassVar[bool] = False  # it can work to a tolerance
    seeded: ClassVar[bool] = True  # the seed may change its answer

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A subclass that computes something else must not pass for the method that it extends.
        if "name" not in vars(cls) and "attribute" in vars(cls):
            cls.name = cls.__name__

    @abstractmethod
    def attribute(self, game: GameFunction) -> Tensor | tuple[Tensor, Tensor]:
        """The values `[T, D]` of one input's D features for its T targets, or those and their standard errors.

        `game(masks)` gives the targets' outputs `[M, T]` for boolean masks `[M, D]`, in which true means kept.
        This is first called on a made-up game, so that a mistake is found before any model call is spent.
        """

    # The rest is what the explainer calls. The built-in methods override it.

    def requirements(self) -> Needs:
        """By default the model's own precision, as the method has no error bars that would count a lesser one."""
        return Needs(own_precision=True)

    def budgets(self, features: Features) -> Budgets:
        return Budgets(least=1, default=features.default_budget, most=UNLIMITED)

    def usable_budget(self, features: Features, wanted: int | None) -> int:
        """The masks to spend on an input: those wanted or the default, but never more than the method can use."""
        budgets = self.budgets(features)
        budget = min(wanted or budgets.default, budgets.most)
        if budget < budgets.least:
            raise ValueError(
                f"A budget of {budget} is too small for {features.count} features: the least is {budgets.least}. "
                "Raise the budget, or use fewer features (fewer cells, for occlusion)."
            )
        return budget

    def recorded_options(self) -> dict[str, Any]:
        """The options as JSON, for an explanation's record and a run's settings."""
        if dataclasses.is_dataclass(self):
            options = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        else:
            options = vars(self)
        return {key: as_json(value) for key, value in options.items() if not key.startswith("_")}

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        """Attribute each of the evaluator's games. By default, `attribute` takes them one at a time."""
        attributions = []
        for index, budget in enumerate(options.budgets):
            game = GameFunction(SingleGame(evaluator, index), budget, options.seed)
            with torch.enable_grad():  # the method may fit a model of its own
                returned = self.attribute(game)
            attributions.append(game.as_attribution(returned, type(self).__name__))
        return attributions


class BatchedMethod(Method):
    """A method that works on several inputs at once, so that they share forward passes. The built-in ones do."""

    seeded = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "attribute" in vars(cls):
            raise TypeError(
                f"{cls.__name__} extends a built-in method, whose `attribute` the explainer does not call. "
                "Subclass gpuxai.Method, and call the built-in one from there, as in gpuxai.Shap().attribute(game)."
            )

    @abstractmethod
    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]: ...

    @abstractmethod
    def budgets(self, features: Features) -> Budgets: ...

    def requirements(self) -> Needs:
        return Needs()

    def attribute(self, game: GameFunction) -> Tensor:
        """The values `[T, D]`, for a method of your own to build on."""
        needs = self.requirements()
        if needs.reads != "outputs" or needs.decision:
            raise TypeError(f"The method {self.name!r} needs more than a game's outputs. Pass it to explain itself.")
        budgets = self.budgets(game.evaluator.games[0].features)
        budget = min(max(game.budget, budgets.least), budgets.most)
        with torch.no_grad():
            (attribution,) = self.attribute_many(game.evaluator, SamplingOptions([budget], None, game.seed))
        return attribution.values
