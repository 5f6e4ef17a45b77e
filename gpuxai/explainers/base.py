"""What the explainers of every kind of input have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuxai.engine.model import Model
from gpuxai.engine.session import Entry, Session
from gpuxai.explainers.pipeline import Item, explain_games
from gpuxai.explainers.request import Request
from gpuxai.explanation import Explanation
from gpuxai.game import Masker

ClassNames = Sequence[str] | Mapping[int, str]


class Explainer:
    def __init__(self, model: Model, class_names: ClassNames | None) -> None:
        self._model = model
        self.class_names = None if class_names is None else _as_names(class_names)

    @property
    def model(self) -> Callable[..., Any]:
        """The model, as it was given."""
        return self._model.function

    @property
    def output(self) -> str:
        """The units of what is explained."""
        output = self._model.output
        if callable(output):
            return getattr(output, "__name__", type(output).__name__).replace("<lambda>", "custom")
        return "probability" if output == "softmax" else output

    def _alternatives(self, masker: Masker) -> Sequence[Masker]:
        """The forms in which the model might want this input, in order. The first that it accepts is used."""
        return [masker]

    def _explain_group(
        self, items: Sequence[Item], request: Request, advance: Callable[[int], Any] = lambda rows: None
    ) -> list[Explanation]:
        """Explain inputs of one kind together, on the model as it is now."""
        with self._model.evaluating(self._model.device(items[0].masker.device)):
            session = Session(self._model, items[0].masker, advance)
            forms = [self._alternatives(item.masker) for item in items]
            last = len(forms[0]) - 1
            choice = next((place for place in range(last) if session.accepts(forms[0][place])), last)
            items = [replace(item, masker=form[choice]) for item, form in zip(items, forms, strict=True)]
            games = session.open([Entry(item.masker, item.target, item.budget) for item in items], self.class_names)
            games[0].n_evals += min(choice + 1, last)
            return explain_games(session, games, items, request, self.output)


def _as_names(names: ClassNames) -> tuple[str, ...]:
    if isinstance(names, Mapping):
        by_index = {str(index): name for index, name in names.items()}
        if set(by_index) == set(map(str, range(len(names)))):
            return tuple(str(by_index[str(index)]) for index in range(len(names)))
    elif not isinstance(names, str | set):
        return tuple(map(str, names))
    raise TypeError("class_names must be a list in the order of the outputs, or a mapping from each index to its name.")
