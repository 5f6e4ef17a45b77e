"""From the second argument of `Explainer` to a masker factory."""

import functools
from collections.abc import Callable
from typing import Any

from gpuxai.core.masker import DeviceMasker, Masker
from gpuxai.core.method import Method
from gpuxai.core.model import ModelAdapter
from gpuxai.io.arrays import copied
from gpuxai.io.sources import Source, WholeEntrySource
from gpuxai.maskers.custom.masker import CustomMasker
from gpuxai.maskers.factory import MaskerFactory


def as_factory(masker: Any) -> MaskerFactory:
    if isinstance(masker, MaskerFactory):
        return masker
    if isinstance(masker, type) and issubclass(masker, MaskerFactory):
        raise TypeError(f"Give gpuxai.maskers.{masker.__name__} its options first, as in {masker.__name__}(...).")
    if isinstance(masker, Masker):
        name = type(masker).__name__
        raise TypeError(
            f"This {name} is the masker of one input, but an explainer makes one for each. "
            f"Pass the class, as in Explainer(model, {name}), or any function from an input to its masker."
        )
    if not callable(masker):
        raise TypeError(
            f"The second argument must map an input to its masker, and a {type(masker).__name__} cannot. "
            "Give a subclass of gpuxai.Masker, a function that returns one, or one of gpuxai.maskers."
        )
    return CustomFactory(masker)


class CustomFactory(MaskerFactory):
    """A user's `Masker` subclass, or any function from an input to its masker."""

    def __init__(self, make_masker: Callable[[Any], Any]) -> None:
        self._make_masker = make_masker

    def bind(self, model: ModelAdapter, *, compiled: bool) -> "CustomFactory":
        """Show the model to the optional `for_model` hook, whose result then makes the maskers."""
        partial = self._make_masker if isinstance(self._make_masker, functools.partial) else None
        for_model = getattr(partial.func if partial else self._make_masker, "for_model", None)
        if for_model is None:
            return self
        make_masker = for_model(model.given)
        if not callable(make_masker):
            raise TypeError(
                f"for_model returned a {type(make_masker).__name__}. Return a function from an input to its masker, "
                "such as functools.partial(cls, model=model)."
            )
        if partial:
            make_masker = functools.partial(make_masker, *partial.args, **partial.keywords)
        return CustomFactory(make_masker)

    def __call__(self, input: Any, method: Method | None = None, /) -> DeviceMasker:
        # The masker gets a copy: it may write to it, and a loader may reuse its buffer before the masks are run.
        masker = self._make_masker(copied(input))
        if isinstance(masker, DeviceMasker):
            return masker
        if not isinstance(masker, Masker):
            raise TypeError(
                f"The explainer's second argument made a {type(masker).__name__} of this input, and not a masker. "
                "Make it a subclass of gpuxai.Masker, or a function that returns one."
            )
        return CustomMasker(masker, input)

    def source(self, inputs: Any, targets: Any, shareable: bool, /) -> Source:
        return WholeEntrySource(inputs, targets, shareable)
