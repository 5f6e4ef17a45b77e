"""From a command's input and options to an explainer."""

import importlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import gpuxai

if TYPE_CHECKING:
    from gpuxai.explainers.base import Explainer

_ENGINE = ("device", "output", "precision", "batch_size", "compile")
_KINDS = {
    "image": ("ImageExplainer", ("segments", "n_segments", "fill")),
    "text": ("TextExplainer", ("features", "fill")),
    "table": ("TabularExplainer", ("background", "n_background", "drop", "fill")),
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
    return "text" if several and not Folder(source).found() and Folder(source, TEXT_SUFFIXES).found() else "image"


def _flags(names: Any) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)


def explainer_for(params: Mapping[str, Any], kind: str) -> "Explainer":
    """The explainer that a command's parameters describe."""
    name, own = _KINDS[kind]
    every = [*_ENGINE, *(option for _, options in _KINDS.values() for option in options)]
    options = {key: params[key] for key in every if params.get(key) is not False and params.get(key) not in (None, ())}
    if foreign := [key for key in options if key not in _ENGINE + own]:
        raise ValueError(f"{_flags(foreign)} has no meaning for this input, which is read as {kind}. Leave it out.")
    build, model = getattr(gpuxai, name), params["model"]
    if not re.fullmatch(r"[\w.]+:\w+", model) or os.path.isdir(model):
        if kind == "table":
            raise ValueError("Give a table's model as package.module:factory, or name a column of texts with --column.")
        return cast("Explainer", build.from_pretrained(model, **options))

    import torch

    from gpuxai.engine.devices import best_device
    from gpuxai.engine.replica import is_sharded
    from gpuxai.explainers.base import Explainer

    device = best_device(options.get("device"))  # before the factory, which may itself call .cuda()
    made = _call(model)
    if isinstance(made, Explainer):
        if not isinstance(made, build):
            raise TypeError(f"{model} returns a {type(made).__name__}, but this input is read as {kind}.")
        if options:
            raise ValueError(
                f"{model} returns an explainer, which has its own options. Set them there, not by {_flags(options)}."
            )
        return cast(Explainer, made)
    if kind != "image" and not isinstance(made, tuple):
        made = (made, None)
    if not (isinstance(made, tuple) and len(made) == 2):
        second = {"image": "preprocess", "text": "tokenizer", "table": "background"}[kind]
        raise TypeError(f"{model} must return (model, {second}), or for more options a gpuxai.{name}.")
    function, second = made
    if isinstance(function, torch.nn.Module) and not is_sharded(function):
        function.to(device)
    if kind == "table":
        second = _background(function, second, options, params["source"])
    elif second is not None or kind == "image":
        options.setdefault("output", "probability")
    return cast(Explainer, build(function, second, **options))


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

    path, dropped = options.pop("background", None), list(options.pop("drop", ()))
    if given is not None:
        if path or dropped:
            raise ValueError("The factory returns its own background. Leave out --background and --drop.")
        return given
    table = read_table(path or source)
    wanted = list(getattr(model, "feature_names_in_", [name for name in table if name not in dropped]))
    if missing := [name for name in wanted + dropped if name not in table]:
        raise ValueError(f"{str(path or source)!r} lacks the columns {missing[:5]}. It has {list(table)[:30]}.")
    if (expected := getattr(model, "n_features_in_", len(wanted))) != len(wanted):
        raise ValueError(
            f"The model takes {expected} columns, and the table has {len(wanted)}. Name others with --drop."
        )
    if hasattr(model, "n_features_in_") and not hasattr(model, "feature_names_in_"):  # it was fitted on an array
        options["feature_names"] = wanted
        return table[wanted].to_numpy()
    return table[wanted]
