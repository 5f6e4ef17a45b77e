"""What captum's Lime and KernelShap converge to, as methods."""

import inspect
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.checks import number_above, one_of
from gpuxai.core.evaluator import Evaluator
from gpuxai.core.features import Features
from gpuxai.core.method import Budgets, Needs, SamplingOptions
from gpuxai.estimation.distributions import CustomKernelDistribution
from gpuxai.estimation.penalties import lasso
from gpuxai.estimation.rounds import estimate
from gpuxai.maskers.tensors import InputDistances
from gpuxai.methods.least_squares import LeastSquares

_NEGLIGIBLE_WEIGHT = 1e-10  # of the heaviest mask beside the whole input


@dataclass(frozen=True, kw_only=True)
class InputLime(LeastSquares):
    """LIME with a fair coin for each feature, and a Gaussian in the distance between the flattened inputs.

    Args:
        distance_mode: "cosine" or "euclidean".
        alpha: the strength of a lasso penalty; 0 is plain least squares.
    """

    distance_mode: str = "cosine"
    kernel_width: float = 1.0
    alpha: float = 0.0

    name = "lime"

    def __post_init__(self) -> None:
        one_of("distance_mode", self.distance_mode, ("cosine", "euclidean"))
        number_above("kernel_width", self.kernel_width, 0)

    @staticmethod
    def of(interpretable_model: Any, similarity_func: Any) -> "InputLime":
        """From the arguments of captum's `Lime`."""
        return InputLime(alpha=_lasso_alpha(interpretable_model), **_kernel_options(similarity_func))

    def requirements(self) -> Needs:
        """No feature map: under this kernel its surrogate would take too many free masks to attribute."""
        return Needs()

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        distribution = CustomKernelDistribution(kernel=self._kernel)
        if not self.alpha:
            return estimate(distribution, self.estimator, evaluator, options)

        def shrink(features: Features, values: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
            return lasso(distribution, features, values, self.alpha), variance

        return estimate(distribution, self.estimator, evaluator, options, shrink)

    def _kernel(self, features: Features, masks: Tensor) -> Tensor:
        """From masks `[M, D]` to their weights `[M]`."""
        distances = cast(InputDistances, features.neighbourhood).distances(masks, self.distance_mode)
        weights = (-0.5 * (distances / self.kernel_width).square()).exp()
        heaviest = weights.topk(features.count + 1).values  # a line needs D + 1 masks; the first is the whole input
        if heaviest[-1] <= _NEGLIGIBLE_WEIGHT * heaviest[1]:
            raise ValueError(
                f"At kernel_width={self.kernel_width:g} too few masks have any weight to fit a line. "
                f"Widen it: their median {self.distance_mode} distance is {float(distances.median()):.3g}."
            )
        return weights


def check_samples(n_samples: int | None, budgets: Budgets, n_features: int) -> None:
    """Refuse too small a budget, in captum's words."""
    if n_samples is not None and n_samples < budgets.least:
        raise ValueError(
            f"n_samples={n_samples} is too small for {n_features} features: the least is {budgets.least}. "
            "Raise it, leave it out, or group the features with feature_mask."
        )


def _lasso_alpha(interpretable_model: Any) -> float:
    """The penalty of one of captum's linear models, which keep their arguments as `construct_kwargs`."""
    if interpretable_model is None:
        return 0.0
    class_name = type(interpretable_model).__name__
    arguments = getattr(interpretable_model, "construct_kwargs", {})
    argument_names = set(arguments) - {"sklearn_module"}
    if class_name == "SkLearnLinearRegression" and not argument_names:
        return 0.0
    if class_name == "SkLearnLasso" and argument_names <= {"alpha"}:
        return number_above("The alpha of interpretable_model", arguments.get("alpha", 1.0), 0)
    listed = ", ".join(f"{name}=..." for name in sorted(argument_names))
    raise ValueError(
        f"interpretable_model={class_name}({listed}) is not supported. "
        "Leave it out for least squares, or give SkLearnLinearRegression() or SkLearnLasso(alpha=...)."
    )


def _kernel_options(similarity_func: Any) -> dict[str, Any]:
    """The arguments that captum's `get_exp_kernel_similarity_function` was given, read from the closure it made."""
    if similarity_func is None:
        return {}
    if not getattr(similarity_func, "__qualname__", "").startswith("get_exp_kernel_similarity_function.<locals>"):
        raise ValueError(
            "A similarity_func of your own is not supported, as it would be called once per sample. "
            "Give one from get_exp_kernel_similarity_function."
        )
    arguments = inspect.getclosurevars(similarity_func).nonlocals
    return {name: arguments[name] for name in ("distance_mode", "kernel_width")}
