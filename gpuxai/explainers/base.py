"""What the explainers of every kind of input have in common."""

import functools
import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from torch import Tensor

from gpuxai.core.checks import whole_number
from gpuxai.core.explanation import Explanation
from gpuxai.core.game import GradientMethod, Masker, Method
from gpuxai.engine.core import Engine, Entry
from gpuxai.engine.model import Model
from gpuxai.engine.outputs import Target
from gpuxai.engine.probe import ProbedGame
from gpuxai.explainers.ahead import prepare_ahead
from gpuxai.explainers.pipeline import Item, explain_games
from gpuxai.explainers.progress import progress_bar
from gpuxai.explainers.request import Request
from gpuxai.io.arrays import plain
from gpuxai.io.sources import Source, Ticket

ClassNames = Sequence[str] | Mapping[int, str]


class Explainer(ABC):
    """A model, with a way to cut its inputs into features and hide them."""

    def __init__(self, given: Any, model: Model, class_names: ClassNames | None) -> None:
        self._given, self._model = given, model
        class_names = model.classes if class_names is None else class_names
        self.class_names = None if class_names is None else _as_names(class_names)

    @property
    def model(self) -> Any:
        """The model, as it was given."""
        return self._given

    @property
    def output(self) -> str:
        """The units of what is explained."""
        output = self._model.output
        if callable(output):
            return getattr(output, "__name__", type(output).__name__).replace("<lambda>", "custom")
        known = output == "softmax" or (output == "raw" and self._model.gives_probabilities)
        return "probability" if known else output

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
    ) -> Explanation:
        """Explain the model's output on one input.

        Args:
            method: a name such as "shap" or "lime", or options such as `gpuxai.Lime(top_k=5)`.
            target: a class index or name, or a list of them; by default the predicted class.
            budget: masks to evaluate, for each background row if there are any. The default grows with the features.
            tolerance: stop before the budget is spent, once ‖stderr‖ / ‖values‖ is under this.
            seed: chooses the masks.
            progress: show a bar; by default on long work in a terminal or notebook.
        """
        request = Request.of(method, budget, tolerance, seed)
        return self._explain_one(self._prepare(input, target, request), request, progress)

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
    ) -> Iterator[Explanation]:
        """Explain inputs lazily and in order. Each answer is that of `explain`, whose options these are, but for:

        Args:
            inputs: any iterable, Dataset or DataLoader, of inputs or of (input, label) pairs; or a table of rows.
            targets: one target for each input, one class for all, or "label" for the dataset's own labels.
            workers: processes that prepare inputs ahead of the model. Only images have any by default.
        """
        request = Request.of(method, budget, tolerance, seed)
        source = self._source(inputs, targets, bool(workers))
        return self._explain_many(source, self._preparer(source, request), request, workers, progress)

    @abstractmethod
    def _prepare(self, input: Any, target: Target, request: Request, /) -> Item: ...

    @abstractmethod
    def _witness(self) -> Any:
        """A fixed input, by which a run tells models apart."""

    def _source(self, inputs: Any, targets: Any, shareable: bool) -> Source:
        return Source(inputs, targets, None, None, shareable)

    def _preparer(self, source: Source, request: Request) -> Callable[[Ticket], Item]:
        return functools.partial(self._prepare_ticket, source, request)

    def _prepare_ticket(self, source: Source, request: Request, ticket: Ticket) -> Item:
        one, target = source.fetch(ticket)
        if source.by_label and (classes := self._model.classes) and (label := plain(target)) in classes:
            target = (self.class_names or ())[classes.index(label)]
        return self._prepare(one, target, request)

    def _unambiguous(self, target: Any) -> Any:
        """An estimator's labels may be numbers that are not their own indices, and a target could mean either."""
        classes = self._model.classes
        if isinstance(target, list | tuple):
            return [self._unambiguous(one) for one in target]
        if not classes or not isinstance(target, int | float) or target not in classes:
            return target
        place = classes.index(target)
        if place != target and 0 <= target < len(classes):
            raise ValueError(
                f"Target {target} could be the class of that label, or the one at that index. Give it by name, "
                f"as one of {list(self.class_names or ())[:20]}."
            )
        return place

    def _default_workers(self, n_inputs: int | None) -> int:
        return 0

    def _explain_one(self, item: Item, request: Request, progress: bool | None) -> Explanation:
        with progress_bar(progress, item.budget, "mask") as advance:
            return self._explain_group([item], request, advance)[0]

    def _alternatives(self, masker: Masker) -> Sequence[Masker]:
        """The forms in which the model might want this input, in order. The first that it accepts is used."""
        return [masker]

    def _explain_group(
        self, items: Sequence[Item], request: Request, advance: Callable[[float], Any] = lambda rows: None
    ) -> list[Explanation]:
        """Explain inputs of one kind together, on the model as it is now."""
        with self._model.evaluating(self._model.device(items[0].masker.device)):
            engine = Engine(self._model, items[0].masker, advance)
            raw = isinstance(request.method, GradientMethod) and request.method.needs_raw_scores
            games = self._open(engine, items, raw)
            items = [replace(item, masker=game.masker) for item, game in zip(items, games, strict=True)]
            output = "raw" if raw and not callable(self._model.output) else self.output
            with engine.working(max(game.n_features for game in games)):
                return explain_games(engine, games, items, request, output)

    def _play(self, items: Sequence[Item], masks: Sequence[Tensor]) -> list[Tensor]:
        """The targets' outputs `[M, T]` on given masks of inputs of one kind."""
        with self._model.evaluating(self._model.device(items[0].masker.device)):
            engine = Engine(self._model, items[0].masker)
            games = self._open(engine, items)
            masks_of, outputs = dict(zip(map(id, games), masks, strict=True)), {}
            for table in engine.tables(games, None, with_base=True):
                played = table.play({place: masks_of[id(game)] for place, game in enumerate(table.games)})
                outputs.update({id(game): played[place].cpu() for place, game in enumerate(table.games)})
            return [outputs[id(game)] for game in games]

    def _open(self, engine: Engine, items: Sequence[Item], raw: bool = False) -> list[ProbedGame]:
        forms = [self._alternatives(item.masker) for item in items]
        choice = engine.first_accepted(forms[0])
        entries = [
            Entry(form[choice], self._unambiguous(item.target), item.budget)
            for item, form in zip(items, forms, strict=True)
        ]
        games = engine.open(entries, self.class_names, raw)
        games[0].n_evals += min(choice + 1, len(forms[0]) - 1)
        return games

    def _identity(self, witness: Item) -> dict[str, Any]:
        """What decides this explainer's answers, as JSON: its options, its weights, and its scores on one input."""
        with self._model.evaluating(self._model.device(witness.masker.device)):
            (game,) = self._open(Engine(self._model, witness.masker), [witness])
        return witness.masking | {
            "output": self.output,
            "precision": self._model.precision,
            "class_names": self.class_names and hashlib.sha256(json.dumps(self.class_names).encode()).hexdigest()[:16],
            "weights": self._model.digest(),
            "scores": game.probe_scores[0, :256].tolist() + game.ends[1].tolist() * (game.masker.n_backgrounds > 1),
        }

    def _explain_stream(
        self, source: Source, prepare: Callable[[Ticket], Item], request: Request, workers: int | None
    ) -> Generator[Explanation | Exception, None, None]:
        """Each input's explanation or error, in order. A few inputs at a time share batches and solves."""
        workers = self._default_workers(source.length) if workers is None else workers
        group: list[Item] = []
        with closing(prepare_ahead(source, prepare, workers)) as prepared:
            for item in prepared:
                if group and (isinstance(item, Exception) or item.masker.kind != group[0].masker.kind):
                    yield from self._explain_or_fail(group, request)
                    group = []
                if isinstance(item, Exception):
                    yield item
                    continue
                group.append(item)
                if self._is_full(group):
                    yield from self._explain_or_fail(group, request)
                    group = []
        yield from self._explain_or_fail(group, request)

    def _is_full(self, group: Sequence[Item]) -> bool:
        """Enough batches that the last, short one hardly matters, yet few enough that results keep coming."""
        masker = group[0].masker
        batch_size = self._model.batch_size or masker.batch_size(self._model.device(masker.device))
        longest = max(item.budget for item in group)
        padded = len(group) * longest * max(item.masker.n_features for item in group)
        pixels = len(group) * math.prod(masker.shape)
        rows = len(group) * longest * masker.n_backgrounds
        return len(group) >= 64 or rows >= 48 * batch_size or max(padded, pixels) >= 1 << 24

    def _explain_or_fail(self, group: Sequence[Item], request: Request) -> Sequence[Explanation | Exception]:
        try:
            return self._explain_group(group, request) if group else []
        except Exception as error:
            if len(group) == 1:
                return [error]
        # One input's fault must not cost the others their answers.
        return [outcome for item in group for outcome in self._explain_or_fail([item], request)]

    def _explain_many(
        self,
        source: Source,
        prepare: Callable[[Ticket], Item],
        request: Request,
        workers: int | None,
        progress: bool | None,
    ) -> Iterator[Explanation]:
        workers = None if workers is None else whole_number("workers", workers, 0)
        return _until_error(self._explain_stream(source, prepare, request, workers), source.length, progress)


def _until_error(
    stream: Generator[Explanation | Exception, None, None], length: int | None, progress: bool | None
) -> Iterator[Explanation]:
    with closing(stream), progress_bar(progress, length, "input") as advance:
        for place, outcome in enumerate(stream):
            if isinstance(outcome, Exception):
                outcome.add_note(f"This is input {place} of explain_many, counting from 0.")
                raise outcome
            advance(1)
            yield outcome


def _as_names(names: ClassNames) -> tuple[str, ...]:
    if isinstance(names, Mapping):
        by_index = {str(index): name for index, name in names.items()}
        if set(by_index) == set(map(str, range(len(names)))):
            return tuple(str(by_index[str(index)]) for index in range(len(names)))
    elif not isinstance(names, str | set):
        return tuple(map(str, names))
    raise TypeError("class_names must be a list in the order of the outputs, or a mapping from each index to its name.")
