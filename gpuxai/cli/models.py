"""From a command's input and options to an explainer."""

import importlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import gpuxai

if TYPE_CHECKING:
    from gpuxai.explainers.explainer import Explainer

_ENGINE_OPTIONS = ("device", "output", "precision", "batch_size", "compile")


class _Kind(NamedTuple):
    """A kind of input. Its classes go by name, so that --help need not import them."""

    explainer: str
    masker: str
    second: str  # what a factory returns beside the model
    options: tuple[str, ...]


_KINDS = {
    "image": _Kind("ImageExplainer", "Image", "preprocess", ("segments", "n_segments", "fill")),
    "text": _Kind("TextExplainer", "Text", "tokenizer", ("features", "fill")),
    "table": _Kind("TabularExplainer", "Table", "background", ("background", "n_background", "drop", "fill")),
}


def kind_of(source: Path, column: str | None, several: bool = False) -> str:
    """By the file's ending. A folder holds images if it has any, and else texts."""
    from gpuxai.io.documents import TABLE_SUFFIXES, TEXT_SUFFIXES
    from gpuxai.io.folder import Folder

    suffix = "" if source.is_dir() else source.suffix.lower()
    if column is not None and suffix not in TABLE_SUFFIXES:
        raise ValueError("--column names the texts in a CSV file. Leave it out here.")
    if suffix in TABLE_SUFFIXES | TEXT_SUFFIXES:
        if not source.exists():
            raise FileNotFoundError(f"There is no file {str(source)!r}. Check the path.")
        return "table" if suffix in TABLE_SUFFIXES and column is None else "text"
    holds_only_texts = several and not Folder(source).found() and Folder(source, TEXT_SUFFIXES).found()
    return "text" if holds_only_texts else "image"


def _flags(names: Any) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)


def explainer_for(params: Mapping[str, Any], kind: str) -> "Explainer":
    """The explainer that a command's parameters describe."""
    options = _given_options(params, kind)
    model = params["model"]
    if re.fullmatch(r"[\w.]+:\w+", model) and not os.path.isdir(model):
        return _from_factory(model, kind, options, params.get("source"))
    if kind == "table":
        raise ValueError("Give a table's model as package.module:factory, or name a column of texts with --column.")
    return cast("Explainer", getattr(gpuxai, _KINDS[kind].explainer).from_pretrained(model, **options))


def _given_options(params: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """The explainer's options that were on the command line, all of which must suit this kind of input."""
    names = [*_ENGINE_OPTIONS, *(name for other in _KINDS.values() for name in other.options)]
    # An option that was left out is None, False or (). A number that equals False was given.
    options = {name: params.get(name) for name in names}
    options = {name: value for name, value in options.items() if value is not False and value not in (None, ())}
    unsuited = [name for name in options if name not in _ENGINE_OPTIONS + _KINDS[kind].options]
    if unsuited:
        raise ValueError(f"{_flags(unsuited)} has no meaning for this input, which is read as {kind}. Leave it out.")
    return options


def _from_factory(factory: str, kind: str, options: dict[str, Any], source: Any) -> "Explainer":
    """Call the user's `package.module:factory`, which returns an explainer or what one is made of."""
    import torch

    from gpuxai.engine.devices import best_device
    from gpuxai.engine.replica import is_sharded

    names = _KINDS[kind]
    device = best_device(options.get("device"))  # before the factory, which may itself call .cuda()
    made = _call(factory)
    if isinstance(made, gpuxai.Explainer):
        if not isinstance(made.masker, getattr(gpuxai.maskers, names.masker)):
            raise TypeError(f"{factory} returns a {type(made).__name__}, but this input is read as {kind}.")
        if options:
            raise ValueError(
                f"{factory} returns an explainer, which has its own options. Set them there, not by {_flags(options)}."
            )
        return made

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
        second = _background(model, second, options, source)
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


def _background(model: Any, given: Any, options: dict[str, Any], source: str) -> Any:
    """The factory's own, or else a file's columns that the model takes. The options that choose it are used up."""
    from gpuxai.io.documents import read_table

    path = options.pop("background", None)
    dropped = list(options.pop("drop", ()))
    if given is not None:
        if path or dropped:
            raise ValueError("The factory returns its own background. Leave out --background and --drop.")
        return given
    table = read_table(path or source)
    wanted = list(getattr(model, "feature_names_in_", [name for name in table if name not in dropped]))
    missing = [name for name in wanted + dropped if name not in table]
    if missing:
        raise ValueError(f"{str(path or source)!r} lacks the columns {missing[:5]}. It has {list(table)[:30]}.")
    expected = getattr(model, "n_features_in_", len(wanted))
    if expected != len(wanted):
        raise ValueError(
            f"The model takes {expected} columns, and the table has {len(wanted)}. Name others with --drop."
        )
    if hasattr(model, "n_features_in_") and not hasattr(model, "feature_names_in_"):  # it was fitted on an array
        options["feature_names"] = wanted
        return table[wanted].to_numpy()
    return table[wanted]
