"""lime's choice of a few explanations that together cover the features that matter."""

import warnings
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from gpuxai.compat.lime.base import Predict
from gpuxai.compat.lime.explanation import Explanation
from gpuxai.compat.lime.lime_tabular import LimeTabularExplainer
from gpuxai.compat.lime.lime_text import LimeTextExplainer
from gpuxai.core.checks import one_of, whole_number
from gpuxai.summary import submodular_pick


class SubmodularPick:
    """`lime.submodular_pick.SubmodularPick`. The inputs share the model's batches.

    `method` is "full" for all of `data`, or "sample" for `sample_size` of it, drawn by the explainer's seed. Other
    keywords are those of `explain_instance`, with `top_labels=1` by default.

    Attributes:
        explanations: one for each candidate.
        sp_explanations: those picked, best first.
        V: their indices in `explanations`.
        indices: each candidate's index in `data`.
    """

    def __init__(
        self,
        explainer: LimeTextExplainer | LimeTabularExplainer,
        data: Any,
        predict_fn: Predict,
        method: str = "sample",
        sample_size: int = 1000,
        num_exps_desired: int = 5,
        num_features: int = 10,
        **kwargs: Any,
    ) -> None:
        if not isinstance(explainer, LimeTextExplainer | LimeTabularExplainer):
            raise TypeError(
                f"explainer is a {type(explainer).__module__}.{type(explainer).__name__}. Give a LimeTextExplainer or "
                "LimeTabularExplainer from gpuxai.compat.lime: the pick needs features that inputs have in common."
            )
        one_of("method", method, ("sample", "full"))
        n_wanted = whole_number("num_exps_desired", num_exps_desired, 1)
        n_inputs = data.shape[0] if hasattr(data, "shape") else len(data)
        if not n_inputs:
            raise ValueError("data is empty. Give the texts or rows to pick from.")

        if method == "full":
            self.indices = list(range(n_inputs))
        else:
            if whole_number("sample_size", sample_size, 1) > n_inputs:
                warnings.warn(f"sample_size is more than the {n_inputs} inputs, so all are used.", stacklevel=2)
            self.indices = np.random.default_rng(explainer.seed).permutation(n_inputs)[:sample_size].tolist()
        if n_wanted > len(self.indices):
            warnings.warn(f"num_exps_desired is more than the {len(self.indices)} candidates.", stacklevel=2)
            n_wanted = len(self.indices)

        by_position = getattr(data, "iloc", data)  # pandas would otherwise look the indices up as labels
        candidates = [by_position[index] for index in self.indices]
        options: dict[str, Any] = {"top_labels": 1, "num_features": num_features} | kwargs
        self.explanations = explainer.explain_instances(candidates, predict_fn, **options)
        self.V = submodular_pick([_weights_by_name(explanation) for explanation in self.explanations], n_wanted)
        self.sp_explanations = [self.explanations[index] for index in self.V]


def _weights_by_name(explanation: Explanation) -> dict[Hashable, float]:
    """Summed over the explained labels. Inputs have a word or a condition in common by its name, and not its id."""
    is_regression = explanation.mode == "regression"
    labels = [explanation.dummy_label] if is_regression else explanation.available_labels()
    weights: dict[Hashable, float] = defaultdict(float)
    for label in labels:
        for name, weight in explanation.as_list(label):
            weights[name] += weight
    return weights
