"""From a command's input and options to an explainer."""

import importlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import gpuxai
from gpuxai.cli.background import background_for
from gpuxai.cli.kinds import KINDS, kind_of, kinds_taken_by

if TYPE_CHECKING:
    from gpuxai.explainers.explainer import Explainer

_ENGINE_OPTIONS = ("device", "output", "scores", "precision", "batch_size", "compile")


def _flags(names: Any) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)


def explainer_for(params: Mapping[str, Any], kinds: Sequence[str]) -> "Explainer":
    """The explainer that a command's parameters describe.

    Args:
        kinds: what the input may be, the likeliest first. The model chooses among them, where it knows.
    """
    options = _given_options(params)
    kinds = [kind for kind in kinds if not _unsuited(options, kind)] or kinds
    _check_suited(options, kinds[0])
    model = params["model"]
    if re.fullmatch(r"[\w.]+:\w+", model) and not os.path.isdir(model):
        return _from_factory(model, kinds, options, params.get("source"))

    kind = kinds[0]
    if kind != "text" and "text" in kinds:
        from gpuxai.models.pretrained import reads_text

        if reads_text(model):
            kind = "text"
    if kind == "table":
        raise ValueError("Give a table's model as package.module:factory, or name a column of texts with --column.")
    return cast("Explainer", getattr(gpuxai, KINDS[kind].explainer).from_pretrained(model, **options))


def _given_options(params: Mapping[str, Any]) -> dict[str, Any]:
    """The explainer's options that were on the command line."""
    names = [*_ENGINE_OPTIONS, *(name for kind in KINDS.values() for name in kind.options)]
    # An option that was left out is None, False or (). A number that equals False was given.
    options = {name: params.get(name) for name in names}
    return {name: value for name, value in options.items() if value is not False and value not in (None, ())}


def _unsuited(options: Mapping[str, Any], kind: str) -> list[str]:
    return [name for name in options if name not in _ENGINE_OPTIONS + KINDS[kind].options]


def _check_suited(options: Mapping[str, Any], kind: str) -> None:
    unsuited = _unsuited(options, kind)
    if unsuited:
        raise ValueError(f"{_flags(unsuited)} has no meaning for this input, which is read as {kind}. Leave it out.")


def _from_factory(factory: str, kinds: Sequence[str], options: dict[str, Any], source: Any) -> "Explainer":
    """Call the user's `package.module:factory`, which returns an explainer or what one is made of."""
    import torch

    from gpuxai.engine.devices import best_device
    from gpuxai.engine.replica import is_sharded

    device = best_device(options.get("device"))  # before the factory, which may itself call .cuda()
    made = _call(factory)
    if isinstance(made, gpuxai.Explainer):
        if kind_of(made) not in kinds:
            raise TypeError(f"{factory} returns a {type(made).__name__}, but this input is read as {kinds[0]}.")
        if options:
            raise ValueError(
                f"{factory} returns an explainer, which has its own options. Set them there, not by {_flags(options)}."
            )
        return made

    taken = kinds_taken_by(made)
    kind = next((kind for kind in kinds if kind in taken), kinds[0])
    names = KINDS[kind]
    if kind != "image" and not isinstance(made, tuple):
        made = (made, None)
    if not (isinstance(made, tuple) and len(made) == 2):
        raise TypeError(
            f"{factory} must return (model, {names.second}), or for more options a gpuxai.{names.explainer}."
        )
    model, second = made
    if isinstance(model, torch.nn.Module) and not is_sharded(model):
        model.to(device)
    if kind == "table":
        second = background_for(model, second, options, source)
    elif second is not None or kind == "image":
        options.setdefault("output", "probability")
    return cast("Explainer", getattr(gpuxai, names.explainer)(model, second, **options))


def _call(factory: str) -> Any:
    module, name = factory.replace(".py:", ":").split(":")
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    function = getattr(importlib.import_module(module), name, None)
    if not callable(function):
        raise ValueError(f"The module {module} has no function {name!r}. Give --model as package.module:factory.")
    return function()
