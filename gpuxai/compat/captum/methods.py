"""What captum's Lime and KernelShap converge to, as methods."""

import inspect
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.checks import number_above, one_of
from gpuxai.core.evaluator import Evaluator
from gpuxai.core.features import Features
from gpuxai.core.method import Budgets, SamplingOptions
from gpuxai.estimation.distributions import CustomKernelDistribution
from gpuxai.estimation.penalties import lasso
from gpuxai.estimation.rounds import estimate
from gpuxai.maskers.tensors import InputDistances
from gpuxai.methods.least_squares import LeastSquares


@dataclass(frozen=True, kw_only=True)
class InputLime(LeastSquares):
    """LIME with a fair coin per feature, and a Gaussian in the distance between the flattened inputs."""

    distance_mode: str = "cosine"
    kernel_width: float = 1.0
    alpha: float = 0.0  # of a lasso

    name = "lime"

    def __post_init__(self) -> None:
        one_of("distance_mode", self.distance_mode, ("cosine", "euclidean"))
        number_above("kernel_width", self.kernel_width, 0)

    @staticmethod
    def of(interpretable_model: Any, similarity_func: Any) -> "InputLime":
        return InputLime(alpha=_alpha(interpretable_model), **_kernel_options(similarity_func))

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        distribution = CustomKernelDistribution(kernel=self._kernel)

        def shrink(features: Features, values: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
            return lasso(distribution, features, values, self.alpha), variance

        return estimate(distribution, self.estimator, evaluator, options, shrink if self.alpha else None)

    def _kernel(self, features: Features, masks: Tensor) -> Tensor:
        distances = cast(InputDistances, features.neighbourhood).distances(masks, self.distance_mode)
        weights = (-0.5 * (distances / self.kernel_width).square()).exp()
        heaviest = weights.topk(features.count + 1).values  # a line needs so many
        if heaviest[-1] <= 1e-10 * heaviest[1]:
            raise ValueError(
                f"At kernel_width={self.kernel_width:g} too few masks have any weight to fit a line. "
                f"Widen it: their median {self.distance_mode} distance is {float(distances.median()):.3g}."
            )
        return weights


def check_samples(n_samples: int | None, budgets: Budgets, n_features: int) -> None:
    if n_samples is not None and n_samples < budgets.least:
        raise ValueError(
            f"n_samples={n_samples} is too small for {n_features} features: the least is {budgets.least}. "
            "Raise it, leave it out, or group the features with feature_mask."
        )


def _alpha(model: Any) -> float:
    kind, options = type(model).__name__, getattr(model, "construct_kwargs", {})
    given = set(options) - {"sklearn_module"}
    if model is None or (kind == "SkLearnLinearRegression" and not given):
        return 0.0
    if kind == "SkLearnLasso" and given <= {"alpha"}:
        return number_above("The alpha of interpretable_model", options.get("alpha", 1.0), 0)
    raise ValueError(
        f"interpretable_model={kind}({', '.join(f'{name}=...' for name in sorted(given))}) is not supported. "
        "Leave it out for least squares, or give SkLearnLinearRegression() or SkLearnLasso(alpha=...)."
    )


def _kernel_options(function: Any) -> dict[str, Any]:
    if function is None:
        return {}
    if not getattr(function, "__qualname__", "").startswith("get_exp_kernel_similarity_function.<locals>"):
        raise ValueError(
            "A similarity_func of your own is not supported, as it would be called once per sample. "
            "Give one from get_exp_kernel_similarity_function."
        )
    options = inspect.getclosurevars(function).nonlocals
    return {name: options[name] for name in ("distance_mode", "kernel_width")}
