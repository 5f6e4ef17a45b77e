"""The explainer, which joins a model, a masker and a method."""

import copy
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from gpuxai.core.checks import whole_number
from gpuxai.core.explanation import Explanation
from gpuxai.core.masker import DeviceMasker, Masker
from gpuxai.core.method import Method, Needs, SamplingOptions
from gpuxai.core.model import Output
from gpuxai.core.targets import Target, plain_target
from gpuxai.engine.devices import check_device
from gpuxai.engine.engine import Engine, Evaluation
from gpuxai.engine.options import EngineOptions
from gpuxai.engine.probe import Query
from gpuxai.explainers import grouping
from gpuxai.explainers.ahead import default_workers, prepare_ahead
from gpuxai.explainers.assembly import assemble
from gpuxai.explainers.dry_run import dry_run
from gpuxai.explainers.progress import progress_bar
from gpuxai.explainers.request import Request
from gpuxai.io.sources import Source, Ticket
from gpuxai.maskers.custom.factory import as_factory
from gpuxai.models import adapt

ClassNames = Sequence[str] | Mapping[int, str]


class Explainer:
    """Explains a model's predictions on any kind of input.

        explainer = gpuxai.Explainer(model, gpuxai.maskers.Image(preprocess), output="probability")
        explanation = explainer.explain("cat.jpg")

    Args:
        model: a module, a scikit-learn estimator, a Hugging Face model or pipeline, or any function from a batch to
            scores. It is left as found.
        masker: maps an input to its `Masker`: one of `gpuxai.maskers`, a subclass of `Masker`, or a function that
            returns one. If it has a method `for_model`, that is called once with the model, and returns the function
            to use.
        output: what to explain: "raw", "probability", "softmax", "sigmoid", "log_odds", or a function of what
            the model returns.
        scores: "logits" or "probabilities": what the model returns. It is needed only where `output` depends on that,
            and neither the model's type nor its answers tell.
        class_names: a name for each output.
        device: where to run; by default the module's own device, or else the input's.
        precision: "auto" uses 16 bits where a probe allows; "full" is the model's own; "bfloat16", "float16".
            Exact answers, anchors and methods of your own always get the model's own.
        batch_size: rows per forward pass. It is halved when memory runs out.
        compile: run the model through `torch.compile`, at one batch shape.
    """

    def __init__(
        self,
        model: Any,
        masker: Callable[[Any], Masker],
        *,
        output: Output = "raw",
        scores: str | None = None,
        class_names: ClassNames | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        compile: bool = False,
    ) -> None:
        factory = as_factory(masker)
        self.adapter = adapt(model, output, scores)
        self.masker = factory.bind(self.adapter, compiled=compile)
        if precision == "auto" and not self.masker.allows_16_bits:
            precision = "full"
        options = EngineOptions(
            device=None if device is None else check_device(device),
            precision=precision,
            batch_size=batch_size,
            compile=compile,
        )
        self.engine = Engine(self.adapter, options)
        names = self.adapter.class_names if class_names is None else class_names
        self.class_names = None if names is None else _as_names(names)

    @property
    def model(self) -> Any:
        """The model, as it was given."""
        return self.adapter.given

    @property
    def output(self) -> str:
        """The units of what is explained."""
        return self.adapter.units

    @property
    def device(self) -> torch.device:
        """Where the model runs, for an input on the CPU."""
        return self.engine.device(torch.device("cpu"))

    def explain(
        self,
        input: Any,
        /,
        method: str | Method = "shap",
        *,
        target: Target = None,
        budget: int | None = None,
        tolerance: float | None = None,
        seed: int = 0,
        progress: bool | None = None,
        **input_options: Any,
    ) -> Explanation:
        """Explain the model's output on one input.

        Args:
            method: a name such as "shap" or "lime", options such as `gpuxai.Lime(top_k=5)`, or your own `Method`.
            target: a class index or name, or a list of them; by default the predicted class.
            budget: masks to evaluate, for each background row if there are any. The default grows with the features.
            tolerance: stop before the budget is spent, once ‖stderr‖ / ‖values‖ is under this.
            seed: chooses the masks.
            progress: show a bar; by default on long work in a terminal or notebook.
            input_options: for an image, `segments` and `preprocessed`, as `ImageExplainer.explain` describes them.
        """
        request = self.request(method, budget, tolerance, seed)
        self._check_input_options(input_options)
        query = self.query(input, target, request, **input_options)
        with progress_bar(progress, query.budget, "mask") as bar, self.open([query], request, bar) as evaluation:
            bar.set_total(evaluation.probes[0].budget)
            return self.explain_open(evaluation, request)[0]

    def explain_many(
        self,
        inputs: Any,
        /,
        method: str | Method = "shap",
        *,
        targets: Any = None,
        budget: int | None = None,
        tolerance: float | None = None,
        seed: int = 0,
        workers: int | None = None,
        progress: bool | None = None,
        **input_options: Any,
    ) -> Iterator[Explanation]:
        """Explain inputs lazily and in order. Each answer is that of `explain`, whose options these are, but for:

        Args:
            inputs: any iterable, Dataset or DataLoader, of inputs or of (input, label) pairs; or a table of rows.
            targets: one target for each input, one class for all, or "label" for the dataset's own labels.
            workers: processes that prepare inputs ahead of the model. Only images have any by default.
        """
        request = self.request(method, budget, tolerance, seed)
        self._check_input_options(input_options)
        source = self.masker.source(inputs, targets, bool(workers), **input_options)
        workers = None if workers is None else whole_number("workers", workers, 0)
        return _until_error(self.stream(source, request, workers), source.length, progress)

    # The steps of those two, which runs, audits and the front ends also build on.

    def request(self, method: str | Method, budget: int | None, tolerance: float | None, seed: int) -> Request:
        """Check a call's options, and that its method suits this kind of input."""
        request = Request.of(method, budget, tolerance, seed)
        objection = self.masker.objection(request.method)
        if objection is not None:
            raise ValueError(objection)
        return request

    def query(self, input: Any, target: Target, request: Request, **input_options: Any) -> Query:
        """Make an input's masker and settle its budget. No model is called, so a worker process can do this."""
        masker = self.masker(input, request.method, **input_options)
        return Query(masker, plain_target(target), request.budget_before_probe(masker.features))

    def explain_group(
        self, queries: Sequence[Query], request: Request, on_progress: Callable[[float], Any] | None = None
    ) -> list[Explanation]:
        """Explain inputs whose rows can share a batch, on the model as it is now."""
        with self.open(queries, request, on_progress) as evaluation:
            return self.explain_open(evaluation, request)

    @contextmanager
    def open(
        self, queries: Sequence[Query], request: Request, on_progress: Callable[[float], Any] | None = None
    ) -> Iterator[Evaluation]:
        """Probe the inputs for a method, once it has passed a trial that needs no model call, and settle budgets."""
        for query in queries:
            dry_run(request, query)
        needs = request.method.requirements()
        with self.engine.open(
            queries, needs, class_names=self.class_names, tolerance=request.tolerance, on_progress=on_progress
        ) as (probes, evaluator):
            budgets = [request.budget_after_probe(probe.game.features, probe.budget) for probe in probes]
            settled = (replace(probe, budget=budget) for probe, budget in zip(probes, budgets, strict=True))
            yield Evaluation(tuple(settled), evaluator)

    def explain_open(self, evaluation: Evaluation, request: Request) -> list[Explanation]:
        """Run the method on inputs that have been probed."""
        probes, evaluator = evaluation
        sampling = SamplingOptions([probe.budget for probe in probes], request.tolerance, request.seed)
        attributions = request.method.attribute_many(evaluator, sampling)
        return [
            assemble(probe, attribution, request, evaluator.n_evals(index))
            for index, (probe, attribution) in enumerate(zip(probes, attributions, strict=True))
        ]

    def stream(
        self, source: Source, request: Request, workers: int | None
    ) -> Generator[Explanation | Exception, None, None]:
        """Each input's explanation or error, in order."""
        if workers is None:
            workers = default_workers(self.device, source.length) if self.masker.is_slow else 0
        prepare = functools.partial(self._query_for_ticket, source, request)
        explain = functools.partial(self.explain_group, request=request)
        with closing(prepare_ahead(source, prepare, workers)) as queries:
            for group in grouping.in_groups(queries, self.engine):
                if isinstance(group, Exception):
                    yield group
                else:
                    yield from grouping.explanations_or_errors(group, explain)

    def evaluate(self, maskers: Sequence[DeviceMasker], masks: Sequence[Tensor], target: Target) -> list[Tensor]:
        """The targets' outputs `[M, T]` on the CPU, for each masker's own masks `[M, D]`."""
        queries = [Query(masker, target) for masker in maskers]
        needs = Needs(sums_to_difference=True)
        with self.engine.open(queries, needs, class_names=self.class_names) as (_, evaluator):
            return [values.cpu() for values in evaluator.values(dict(enumerate(masks))).values()]

    def scores(self, masker: DeviceMasker, masks: Tensor, backgrounds: Tensor) -> Tensor:
        """All of the model's scores `[M, C]`, for masks `[M, D]` that each name one background."""
        return self.engine.scores(masker, masks, backgrounds)

    def with_options(self, **changes: Any) -> Self:
        """A copy that shares the model and the masker, with other `EngineOptions`."""
        changed = copy.copy(self)
        changed.engine = Engine(self.adapter, replace(self.engine.options, **changes))
        return changed

    def _check_input_options(self, input_options: Mapping[str, Any]) -> None:
        for name in input_options:
            if name not in self.masker.input_options:
                hint = "explain takes target=, and explain_many targets=." if name in ("target", "targets") else ""
                raise TypeError(f"There is no option {name!r} for this kind of input. {hint or 'See help(explainer).'}")

    def _query_for_ticket(self, source: Source, request: Request, ticket: Ticket) -> Query:
        input, target = source.fetch(ticket)
        return self.query(input, target, request, **ticket.options)


def _until_error(
    stream: Generator[Explanation | Exception, None, None], length: int | None, progress: bool | None
) -> Iterator[Explanation]:
    with closing(stream), progress_bar(progress, length, "input") as advance:
        for position, outcome in enumerate(stream):
            if isinstance(outcome, Exception):
                outcome.add_note(f"This is input {position} of explain_many, counting from 0.")
                raise outcome
            advance(1)
            yield outcome


def _as_names(names: ClassNames) -> tuple[str, ...]:
    if isinstance(names, Mapping):
        by_index = {str(index): name for index, name in names.items()}  # JSON has turned many such keys into text
        if set(by_index) == set(map(str, range(len(names)))):
            return tuple(str(by_index[str(index)]) for index in range(len(names)))
    elif not isinstance(names, str | set):
        return tuple(map(str, names))
    raise TypeError("class_names must be a list in the order of the outputs, or a mapping from each index to its name.")
