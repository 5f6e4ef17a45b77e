"""From probed games to explanations: the part that every kind of input shares."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.explanation import Cells, Explanation, Predicted, Record, Text
from gpuxai.core.game import Attribution, DecisionMethod, Effort, GradientMethod, Masker, MaskMethod
from gpuxai.engine.core import Engine
from gpuxai.engine.outputs import Target
from gpuxai.engine.probe import ProbedGame
from gpuxai.explainers.request import Request


@dataclass(frozen=True)
class Item:
    """One input, ready for the engine, with what its explanation will say about it."""

    masker: Masker
    budget: int
    feature_names: tuple[str, ...]
    target: Target = None
    masking: dict[str, Any] = field(default_factory=dict)
    input: Tensor | Text | Cells | None = None
    segments: Tensor | None = None
    played: Tensor | None = None  # which features the masker has, if it leaves out those that cannot matter

    def __post_init__(self) -> None:
        if hasattr(self.target, "tolist"):
            object.__setattr__(self, "target", self.target.tolist())  # type: ignore[union-attr]


def explain_games(
    engine: Engine, games: Sequence[ProbedGame], items: Sequence[Item], request: Request, output: str
) -> list[Explanation]:
    method, found = request.method, {}
    item_of = {id(game): item for game, item in zip(games, items, strict=True)}
    if isinstance(method, GradientMethod):
        found = {id(game): _by_gradients(engine, game, item_of[id(game)], method) for game in games}
    elif isinstance(method, MaskMethod):
        decisions = (
            {id(game): engine.decision(game, method.margin) for game in games}
            if isinstance(method, DecisionMethod)
            else {}
        )
        for game in games:
            game.exact |= bool(decisions)  # a proof for a rounded model is none for this one
        for table in engine.tables(games, request.tolerance, method.sums_to_difference):
            for game in table.games if decisions else ():
                game.readout, game.outcome = decisions[id(game)]
            effort = Effort([item_of[id(game)].budget for game in table.games], request.tolerance, request.seed)
            found.update(zip(map(id, table.games), method.attribute(table, effort), strict=True))
            del table  # with its copy of the weights, before the next one is made
    else:
        raise ValueError(f"The method {method.name!r} needs a TabularExplainer of a tree ensemble. Use 'shap' here.")
    return [assemble(game, item_of[id(game)], found[id(game)], request, output) for game in games]


def _by_gradients(engine: Engine, game: ProbedGame, item: Item, method: GradientMethod) -> Attribution:
    if item.segments is None:
        raise ValueError(f"The method {method.name!r} works on the pixels of an image. Use 'shap' or 'lime' here.")
    axis = getattr(item.masker, "channel_axis", None)
    pixels = engine.differentiate(game, axis, lambda exposed: method.pixels(exposed, item.budget))
    pixels = pixels.to("cpu", torch.float64)
    if not pixels.isfinite().all():
        raise ValueError("The model's gradients hold NaN or infinity. Use a method that only hides, such as 'shap'.")
    if (pixels.flatten(1).amax(1) == pixels.flatten(1).amin(1)).any():
        warnings.warn(f"The {method.name} map is flat, so it says nothing. Try another layer or method.", stacklevel=2)
    return Attribution(
        values=pixels.new_zeros(len(pixels), game.n_features).index_add_(1, item.segments.flatten(), pixels.flatten(1)),
        base=game.ends[1].cpu(),
        constant=torch.zeros(len(pixels), dtype=torch.bool),
        estimator="gradients",
        stop="budget",
        pixel_values=pixels,
    )


def assemble(game: ProbedGame, item: Item, found: Attribution, request: Request, output: str) -> Explanation:
    constant = [name for name, same in zip(game.target_names, found.constant.tolist(), strict=True) if same]
    if constant:
        warnings.warn(
            f"No mask changed the output for {', '.join(constant)}, so every value is zero. "
            "Check that the model reads its input, and that hidden features differ from kept ones.",
            stacklevel=2,
        )
    scores = game.probe_scores
    dtype = torch.float32 if scores.is_floating_point() and scores.itemsize < 8 else torch.float64

    def by_feature(columns: Tensor) -> Tensor:
        if item.played is None:
            return columns.to(dtype)
        return columns.new_zeros(len(columns), len(item.feature_names)).index_copy_(1, item.played, columns).to(dtype)

    explanation = Explanation(
        values=by_feature(found.values),
        stderr=None if found.stderr is None else by_feature(found.stderr),
        prediction=game.ends[0].to("cpu", dtype, copy=True),
        base=found.base.to(dtype),
        targets=tuple(game.targets),
        target_names=tuple(game.target_names),
        feature_names=item.feature_names,
        output=output,
        predicted=Predicted(*game.predicted),
        fidelity=None if found.fidelity is None or found.constant.all() else found.fidelity.to(dtype),
        n_evals=game.n_evals,
        record=Record(
            method=request.method.name,
            options=asdict(request.method),  # type: ignore[call-overload]
            estimator=found.estimator,
            fallback=found.fallback,
            seed=request.seed,
            budget=item.budget,
            tolerance=request.tolerance,
            stop=found.stop,
            precision=game.precision,
            precision_error=game.precision_error,
            masking=item.masking,
            mirrored=game.mirrored,
            mirror_sum=game.mirror_sum,
        ),
        input=item.input,
        segments=item.segments,
        pixel_values=None if found.pixel_values is None else found.pixel_values.to(dtype),
    )
    if not (found.rule or found.trees or found.interactions):
        return explanation
    names = range(len(item.feature_names)) if item.played is None else item.played.tolist(), explanation.labels
    return replace(
        explanation,
        rule=found.rule and found.rule.named(*names)._replace(outcome=game.outcome),
        trees=found.trees and tuple(tree.named(*names) for tree in found.trees),
        interactions=found.interactions
        and tuple(tuple(one.named(*names) for one in own) for own in found.interactions),
    )
