"""Asking the model again about a few finished inputs. One reference input may not tell two models apart."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuxai.core.explanation import Explanation, Text
from gpuxai.core.method import BatchedMethod, Method, Needs
from gpuxai.core.targets import Column, Target
from gpuxai.engine.probe import Query
from gpuxai.explainers.explainer import Explainer
from gpuxai.explainers.request import Request
from gpuxai.methods import Occlusion
from gpuxai.runs import rounding

MOST_RECHECKED = 8


class Finished(NamedTuple):
    name: str
    input: Any
    explanation: Explanation


class Recheck:
    """Compares stored explanations with what the model says now.

    Args:
        target: the run's.
        allowed_rounding: one of those in `rounding`.
    """

    def __init__(self, explainer: Explainer, request: Request, target: Target, allowed_rounding: float) -> None:
        self._explainer = explainer.with_options(tune=False, compile=False)  # both ends come from the model as given
        self._request = request
        self._target = target
        self._rounding = allowed_rounding

    def difference(self, items: Sequence[Finished]) -> str | None:
        """The first one found, in words."""
        spread = max((_spread(item.explanation, self._request.method) for item in items), default=0)
        for name, input, stored in items:
            query = Query(self._explainer.masker(input, self._request.method), self._target_of(stored))
            if isinstance(stored.input, Text) and query.masker.describe().feature_names != stored.feature_names:
                return f"the text {name!r} is now cut into other features"
            if self._request.method.requirements().reads == "trees":
                difference = self._explain_again(query, stored, spread)
            else:
                difference = self._evaluate_ends(query, stored, spread)
            if difference is not None:
                return f"{difference} for {name!r}"
        return None

    def _target_of(self, stored: Explanation) -> Target:
        """The run's, which must still mean the same classes; or else the stored class, wherever its column now is."""
        if self._target is not None:
            return self._target
        column, name = stored.targets[0], stored.target_names[0]
        names = self._explainer.class_names or ()
        if name in names and name not in names[column : column + 1]:
            return name
        return Column(column)

    def _explain_again(self, query: Query, stored: Explanation, spread: float) -> str | None:
        """Reading trees takes few model calls, and has no error, so the values themselves are compared."""
        (now,) = self._explainer.explain_group([query], self._request)
        if (now.target_names, now.output) != (stored.target_names, stored.output):
            return "the model's outputs mean something else"
        before, after = (torch.cat([one.values, one.base[:, None]], 1).double() for one in (stored, now))
        if ((before - after).abs() > rounding.allowed_in_outputs(before, spread, rounding.ESTIMATOR)).any():
            return "the model's trees give other scores"
        return None

    def _evaluate_ends(self, query: Query, stored: Explanation, spread: float) -> str | None:
        method = self._request.method
        wanted = method.requirements()
        needs = Needs(raw_scores=wanted.raw_scores, own_decision=wanted.own_decision, own_precision=True)
        with self._explainer.engine.open([query], needs, class_names=self._explainer.class_names) as ((probe,), _):
            prediction, base = probe.game.ends.cpu()
        if (probe.target_names, probe.units) != (stored.target_names, stored.output):
            return "the model's outputs mean something else"
        if not self._agrees(stored.prediction, prediction, stored.output, spread):
            return "the model gives other scores"
        # fill="auto" chooses by a threshold, and may choose otherwise for an image that lies on it.
        has_same_fill = probe.masker.describe().masking.get("fill") == stored.record.masking.get("fill")
        if _base_is_all_hidden(method) and has_same_fill and not self._agrees(stored.base, base, stored.output, spread):
            return "with every feature hidden, the model gives other scores"
        return None

    def _agrees(self, stored: Tensor, now: Tensor, units: str, spread: float) -> bool:
        stored = stored.double()
        if units in ("probability", "sigmoid"):
            allowed = rounding.allowed_in_probabilities(stored, self._rounding)
        else:
            allowed = rounding.allowed_in_outputs(stored, spread, self._rounding)
        return bool(((stored - now).abs() <= allowed).all())


def _base_is_all_hidden(method: Method) -> bool:
    """Whether its `base` is the model's output with none kept, and not an estimate such as an intercept."""
    needs = method.requirements()
    is_users_own = not isinstance(method, BatchedMethod)
    return needs.sums_to_difference or needs.reads == "gradients" or is_users_own or isinstance(method, Occlusion)


def _spread(explanation: Explanation, method: Method) -> float:
    """How far hiding moves the output. The values of anchors are precisions, which do not tell."""
    if method.requirements().decision:
        return float(explanation.prediction.abs().max())
    return float((explanation.prediction - explanation.base).abs().max())
