"""Asking the model again about finished inputs. One reference input may not tell two models apart."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.explanation import Cells, Explanation, Text
from gpuxai.core.features import Features
from gpuxai.core.masker import DeviceMasker
from gpuxai.core.method import BatchedMethod, Method, Needs
from gpuxai.core.targets import Column, Target
from gpuxai.engine.probe import Probe, Query
from gpuxai.explainers.explainer import Explainer
from gpuxai.explainers.grouping import in_groups
from gpuxai.explainers.request import Request
from gpuxai.methods import Occlusion
from gpuxai.runs import rounding

_LEAST_RECHECKED = 8
_MOST_RECHECKED = 256
_MOST_ROWS = 100_000  # of a cheap model: each input that is rechecked costs a call for every background row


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
        queries = []
        for name, input, stored in items:
            query = Query(self._explainer.masker(input, self._request.method), self._target_of(stored))
            difference = _other_features(query.masker, stored)
            if difference is not None:
                return f"{name!r} {difference}"
            queries.append(query)

        reads_trees = self._request.method.requirements().reads == "trees"
        compare = self._explain_again if reads_trees else self._evaluate_ends
        remaining = iter(items)
        for group in in_groups(queries, self._explainer.engine):
            assert isinstance(group, list)
            finished = list(itertools.islice(remaining, len(group)))
            differences = compare(group, [item.explanation for item in finished], spread)
            for item, difference in zip(finished, differences, strict=True):
                if difference is not None:
                    return f"{difference} for {item.name!r}"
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

    def _explain_again(self, queries: list[Query], stored: list[Explanation], spread: float) -> list[str | None]:
        """Reading trees takes few model calls, and has no error, so the values themselves are compared."""
        explanations = self._explainer.explain_group(queries, self._request)
        return [_other_values(now, before, spread) for now, before in zip(explanations, stored, strict=True)]

    def _evaluate_ends(self, queries: list[Query], stored: list[Explanation], spread: float) -> list[str | None]:
        wanted = self._request.method.requirements()
        needs = Needs(raw_scores=wanted.raw_scores, own_decision=wanted.own_decision, own_precision=True)
        with self._explainer.engine.open(queries, needs, class_names=self._explainer.class_names) as (probes, _):
            return [self._other_ends(probe, before, spread) for probe, before in zip(probes, stored, strict=True)]

    def _other_ends(self, probe: Probe, stored: Explanation, spread: float) -> str | None:
        method = self._request.method
        prediction, base = probe.game.ends.cpu()
        if (probe.target_names, probe.units) != (stored.target_names, stored.output):
            return _other_meaning(probe.target_names, probe.units, stored)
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


def names_to_recheck(names: list[str], features: Features) -> list[str]:
    """Evenly spaced among the finished names. Of a cheap model many are asked, as a change may touch only a few."""
    count = _LEAST_RECHECKED
    if features.cheap:
        count = max(count, min(_MOST_RECHECKED, _MOST_ROWS // features.backgrounds.count))
    places = np.linspace(0, len(names) - 1, min(count, len(names))).round().astype(int)
    return [names[place] for place in places]


def _other_features(masker: DeviceMasker, stored: Explanation) -> str | None:
    if not isinstance(stored.input, Text | Cells) or masker.describe().feature_names == stored.feature_names:
        return None
    if isinstance(stored.input, Text):
        return "is now cut into other features"
    shown = ", ".join(map(repr, stored.feature_names[:2]))
    return f"has features of other names, so pass the stored ones, as in feature_names=[{shown}, ...]"


def _other_meaning(names: tuple[str, ...], units: str, stored: Explanation) -> str:
    before = f"{stored.output} of {list(stored.target_names)}"
    return f"the model's outputs mean something else, {units} of {list(names)} in place of {before},"


def _other_values(now: Explanation, stored: Explanation, spread: float) -> str | None:
    if (now.target_names, now.output) != (stored.target_names, stored.output):
        return _other_meaning(now.target_names, now.output, stored)
    before, after = (torch.cat([each.values, each.base[:, None]], 1).double() for each in (stored, now))
    if ((before - after).abs() > rounding.allowed_in_outputs(before, spread, rounding.ESTIMATOR)).any():
        return "the model's trees give other scores"
    return None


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
