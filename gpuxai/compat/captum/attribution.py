"""The two attribution classes."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from captum.attr import PerturbationAttribution
from captum.log import log_usage
from torch import Tensor, nn

from gpuxai.compat.captum.arguments import Batch
from gpuxai.compat.captum.methods import InputLime, check_samples
from gpuxai.core.checks import whole_number
from gpuxai.core.game import Method
from gpuxai.engine.core import Engine
from gpuxai.engine.cost import LEAST_COSTLY, budget_within, counting
from gpuxai.engine.model import Model
from gpuxai.engine.outputs import Target
from gpuxai.engine.probe import ProbedGame, check_repeats
from gpuxai.explainers.base import Explainer
from gpuxai.explainers.pipeline import Item
from gpuxai.explainers.request import MAX_FEATURES, Request
from gpuxai.maskers.tensors import Arguments, TensorsMasker
from gpuxai.methods import Shap

_CHECKED_ROWS = 4  # by _check_rows_apart


class _Attribution(PerturbationAttribution):  # type: ignore[misc]
    def __init__(self, forward_func: Callable[..., Any], method: Method, precision: str, seed: int) -> None:
        super().__init__(forward_func)
        self._method, self._precision, self._seed = method, precision, seed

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
        size = perturbations_per_eval
        size = None if size is None else whole_number("perturbations_per_eval", size, 1)
        # 16 bits cannot hold a table's numbers.
        table = all(one.is_floating_point() and one.ndim <= 2 for one in batch.inputs)
        precision = "full" if table and self._precision == "auto" else self._precision

        def explainer(size: int | None) -> _Tensors:
            return _Tensors(self.forward_func, precision, size)

        if target is None and len(batch) > 1 and explainer(1).gives_one_number(batch):
            if size not in (None, 1):
                raise ValueError(
                    "forward_func gives one number for a whole batch, so perturbations_per_eval must be 1."
                )
            examples, size = [(batch.whole(), 0)], 1
        else:
            examples = batch.examples(target)
        request = Request.of(self._method, budget, None, self._seed)
        items = [_item(masker, column, request, _CHECKED_ROWS * (size is None)) for masker, column in examples]
        try:
            found = explainer(size).values(items, request, show_progress)
        except _BatchError:  # captum's default is one row a call, and some functions rely on that
            found = explainer(1).values(items, request, show_progress)
        values = torch.zeros((len(found), batch.n_ids))
        for row, (masker, _), own in zip(values, examples, found, strict=True):
            row[masker.played] = own.float()
        if not return_input_shape:
            return values
        return batch.spread(values) if isinstance(inputs, tuple) else batch.spread(values)[0]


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


def _item(masker: TensorsMasker, column: int, request: Request, n_checked: int) -> Item:
    if masker.n_features > MAX_FEATURES:
        raise ValueError(
            f"There are {masker.n_features:,} features, and the limit is {MAX_FEATURES:,}. Give a feature_mask."
        )
    check_samples(request.budget, budgets := request.method.budgets(masker), masker.n_features)
    budget = request.budget_for(masker)
    if request.budget is not None and budget < budgets.most:
        budget = budget_within(max(budget - n_checked, budgets.least), masker.n_features)
    return Item(masker, budget, ("",) * masker.n_features, column)


def _check_rows_apart(engine: Engine, game: ProbedGame) -> None:
    """Raise if a row's scores depend on its company, as when a function scales by `x.max()`.

    Of a mask and its complement, one hides whatever such a function looks for.
    """
    half = torch.arange(game.n_features) % 2 == 0
    masks = torch.stack([half, ~half])
    together, *apart = (
        engine.scores(game.masker, [rows], [torch.zeros(len(rows), dtype=torch.long)])[0].cpu()
        for rows in (masks, *masks.split(1))
    )
    for own, alone in zip(together, apart, strict=True):
        check_repeats(torch.cat([own[None], game.probe_scores.cpu()]), [alone], game.probe_scores.is_cuda)


class _BatchError(Exception):
    """The function failed its probe at a batch size that the user did not choose."""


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
        self.module, self.training = module, getattr(module, "training", False)

    def forward(self, batch: Arguments) -> Any:
        return _call(self.module, batch)


class _FunctionCall:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__self__ = getattr(function, "__self__", None)  # the engine sets a method's module to eval mode

    def __call__(self, batch: Arguments) -> Any:
        return _call(self._function, batch)


class _Tensors(Explainer):
    """Its inputs are items already."""

    def __init__(self, function: Callable[..., Any], precision: str, batch_size: int | None) -> None:
        call = _ModuleCall(function) if isinstance(function, nn.Module) else _FunctionCall(function)
        super().__init__(function, Model(call, precision=precision, batch_size=batch_size), None)

    def gives_one_number(self, batch: Batch) -> bool:
        with self._model.evaluating(self._model.device(batch.inputs[0].device)):
            returned = self.model(*(one.clone() for one in batch.inputs), *batch.extras)
        return torch.as_tensor(getattr(returned, "logits", returned)).numel() == 1

    def values(self, items: Sequence[Item], request: Request, progress: bool) -> list[Tensor]:
        if len(items) == 1:
            return [self._explain_one(items[0], request, progress).values[0]]
        source = self._source(list(items), None, False)
        return [
            one.values[0] for one in self._explain_many(source, self._preparer(source, request), request, 0, progress)
        ]

    def _open(self, engine: Engine, items: Sequence[Item], raw: bool = False) -> list[ProbedGame]:
        pictures = len(items[0].masker.shape) >= 3
        try:
            with counting() if pictures else nullcontext() as work:
                games = super()._open(engine, items, raw)
            if self._model.batch_size is None:
                _check_rows_apart(engine, games[0])
        except Exception as error:
            if self._model.batch_size is None:
                raise _BatchError from error
            raise
        # The engine's own limit is lower: it aims at the least error for the time, and this at captum's time.
        slight = work is None or work.is_slight(sum(game.n_evals for game in games), LEAST_COSTLY)
        for game in games:
            game.cheap |= slight
        return games

    def _prepare(self, item: Item, target: Target, request: Request, /) -> Item:
        return item

    def _witness(self) -> Any:
        raise TypeError("The captum front end has no fixed kind of input, so it cannot be used in a run.")
