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
        V: their places in `explanations`.
        indices: each candidate's place in `data`.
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
        wanted = whole_number("num_exps_desired", num_exps_desired, 1)
        count = data.shape[0] if hasattr(data, "shape") else len(data)
        if not count:
            raise ValueError("data is empty. Give the texts or rows to pick from.")
        self.indices = list(range(count))
        if method == "sample":
            if whole_number("sample_size", sample_size, 1) > count:
                warnings.warn(f"sample_size is more than the {count} inputs, so all are used.", stacklevel=2)
            self.indices = np.random.default_rng(explainer.seed).permutation(count)[:sample_size].tolist()
        if wanted > len(self.indices):
            warnings.warn(f"num_exps_desired is more than the {len(self.indices)} candidates.", stacklevel=2)

        inputs = [getattr(data, "iloc", data)[index] for index in self.indices]
        options: dict[str, Any] = {"top_labels": 1, "num_features": num_features} | kwargs
        self.explanations = explainer._explain_all(inputs, predict_fn, **options)
        self.V = submodular_pick([_by_name(one) for one in self.explanations], min(wanted, len(inputs)))
        self.sp_explanations = [self.explanations[place] for place in self.V]


def _by_name(explanation: Explanation) -> dict[Hashable, float]:
    weights: dict[Hashable, float] = defaultdict(float)
    for label in [1] if explanation.mode == "regression" else explanation.available_labels():
        for name, weight in explanation.as_list(label):
            weights[name] += weight
    return weights
