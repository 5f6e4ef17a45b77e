"""The two attribution classes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from captum.attr import PerturbationAttribution
from captum.log import log_usage
from torch import Tensor, nn

from gpuxai.compat.budget import budget_within
from gpuxai.compat.captum.arguments import Batch
from gpuxai.compat.captum.methods import InputLime, check_samples
from gpuxai.core.checks import whole_number
from gpuxai.core.method import Method
from gpuxai.engine.cost import SURROGATE_WORK
from gpuxai.engine.probe import Query
from gpuxai.explainers.explainer import Explainer
from gpuxai.explainers.grouping import in_groups
from gpuxai.explainers.progress import progress_bar
from gpuxai.explainers.request import Request, check_n_features
from gpuxai.maskers.tensors import Arguments, TensorsMasker
from gpuxai.methods import Shap


class _Attribution(PerturbationAttribution):  # type: ignore[misc]
    def __init__(self, forward_func: Callable[..., Any], method: Method, precision: str, seed: int) -> None:
        super().__init__(forward_func)
        self._method = method
        self._precision = precision
        self._seed = seed

    @property
    def multiplies_by_inputs(self) -> bool:
        return False

    @log_usage()  # type: ignore[untyped-decorator]  # NoiseTunnel calls what this wraps
    def attribute(
        self,
        inputs: Any,
        baselines: Any = None,
        target: Any = None,
        additional_forward_args: Any = None,
        feature_mask: Any = None,
        n_samples: int | None = None,
        perturbations_per_eval: int | None = None,
        return_input_shape: bool = True,
        show_progress: bool = False,
    ) -> Any:
        """Attribute each example's target to its features. The arguments and result are captum's, but for:

        Args:
            n_samples: masks for each example, counting the engine's first probes. The default grows with the features.
            perturbations_per_eval: rows in a batch. By default it is chosen for you, and is 1 for a function that
                fails on more, or whose rows affect each other.
        """
        batch = Batch.of(inputs, baselines, feature_mask, additional_forward_args)
        budget = None if n_samples is None else whole_number("n_samples", n_samples, 1)
        batch_size = perturbations_per_eval
        if batch_size is not None:
            batch_size = whole_number("perturbations_per_eval", batch_size, 1)
        explainer = self._explainer(batch)

        if target is None and len(batch) > 1 and _gives_one_number(explainer, self.forward_func, batch):
            if batch_size not in (None, 1):
                raise ValueError(
                    "forward_func gives one number for a whole batch, so perturbations_per_eval must be 1."
                )
            examples = [(batch.whole(), 0)]
            batch_size = 1
        else:
            examples = batch.examples(target)

        request = Request.of(self._method, budget, None, self._seed)
        queries = [Query(masker, column, _budget(masker, request)) for masker, column in examples]
        by_example = _values(explainer, queries, request, batch_size, show_progress)

        values = torch.zeros((len(examples), batch.n_ids))
        for row, (masker, _), active_values in zip(values, examples, by_example, strict=True):
            row[masker.active] = active_values.float()
        if not return_input_shape:
            return values
        return batch.spread(values) if isinstance(inputs, tuple) else batch.spread(values)[0]

    def _explainer(self, batch: Batch) -> Explainer:
        function = self.forward_func
        call = _ModuleCall(function) if isinstance(function, nn.Module) else _FunctionCall(function)
        is_table = all(tensor.is_floating_point() and tensor.ndim <= 2 for tensor in batch.inputs)
        # 16 bits cannot hold a table's numbers.
        precision = "full" if is_table and self._precision == "auto" else self._precision
        explainer = Explainer(call, lambda masker: masker, precision=precision)  # its inputs are maskers already
        # The engine's own limit is lower: that aims at the least error for the time, and this at captum's time.
        return explainer.with_options(cheap_multiply_adds=SURROGATE_WORK)


class Lime(_Attribution):
    """The fit that `captum.attr.Lime` converges to, by default without its lasso.

    Args:
        interpretable_model: `SkLearnLinearRegression()`, which is the default, or `SkLearnLasso(alpha=...)`.
        similarity_func: one from `get_exp_kernel_similarity_function`; by default cosine, of width 1.
        perturb_func: not supported.
        precision: as for `gpuxai.ImageExplainer`.
        seed: chooses the masks.
    """

    def __init__(
        self,
        forward_func: Callable[..., Any],
        interpretable_model: Any = None,
        similarity_func: Any = None,
        perturb_func: Any = None,
        *,
        precision: str = "auto",
        seed: int = 0,
    ) -> None:
        if perturb_func is not None:
            raise ValueError("perturb_func is not supported. Leave it out: each feature is kept by a fair coin.")
        super().__init__(forward_func, InputLime.of(interpretable_model, similarity_func), precision, seed)


class KernelShap(_Attribution):
    """Shapley values, as `captum.attr.KernelShap` estimates them. `precision` and `seed` are as for `Lime`."""

    def __init__(self, forward_func: Callable[..., Any], *, precision: str = "auto", seed: int = 0) -> None:
        super().__init__(forward_func, Shap(), precision, seed)


def _budget(masker: TensorsMasker, request: Request) -> int:
    """The budget for one example. captum's `n_samples` counts every row, so the probe's are taken off."""
    features = masker.features
    check_n_features(features.count, "Give a feature_mask.")
    budgets = request.method.budgets(features)
    check_samples(request.budget, budgets, features.count)
    budget = request.budget_for(features)
    if request.budget is None or budget >= budgets.most:
        return budget
    return budget_within(budget, features.count)


def _values(
    explainer: Explainer, queries: Sequence[Query], request: Request, batch_size: int | None, progress: bool
) -> list[Tensor]:
    """Each example's values. Without a batch size, the function gets batches if it can take them."""
    explainer = explainer.with_options(batch_size=batch_size)
    values = []
    with progress_bar(progress, sum(query.budget for query in queries), "mask") as advance:
        for group in in_groups(queries, explainer.engine):
            with ExitStack() as stack:
                try:
                    evaluation = stack.enter_context(explainer.open(group, request, advance))
                except Exception:
                    if explainer.engine.options.batch_size is not None:
                        raise
                    # captum's default is one row a call, and some functions rely on that.
                    explainer = explainer.with_options(batch_size=1)
                    evaluation = stack.enter_context(explainer.open(group, request, advance))
                values += [explanation.values[0] for explanation in explainer.explain_open(evaluation, request)]
    return values


def _gives_one_number(explainer: Explainer, function: Callable[..., Any], batch: Batch) -> bool:
    with explainer.adapter.eval_no_grad(explainer.engine.device(batch.inputs[0].device)):
        returned = function(*(tensor.clone() for tensor in batch.inputs), *batch.extras)
    return torch.as_tensor(getattr(returned, "logits", returned)).numel() == 1


def _call(function: Callable[..., Any], batch: Arguments) -> Any:
    returned = function(*batch.values)
    if batch.index is None:
        return returned
    scores = torch.as_tensor(getattr(returned, "logits", returned))
    picked = scores[:, *batch.index] if batch.index else scores
    if picked.numel() != len(batch):
        raise ValueError(
            f"For a batch of {len(batch)}, forward_func returned shape {list(scores.shape)}. "
            "Give a target that picks one number for each example."
        )
    return picked.reshape(-1)


class _ModuleCall(nn.Module):
    """A module, so that the engine can copy and tune the one inside."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = getattr(module, "training", False)

    def forward(self, batch: Arguments) -> Any:
        return _call(self.module, batch)


class _FunctionCall:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__self__ = getattr(function, "__self__", None)  # so that a method's module is put in eval mode

    def __call__(self, batch: Arguments) -> Any:
        return _call(self._function, batch)
