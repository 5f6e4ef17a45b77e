"""The file of one explanation: safetensors, with all else as JSON in its header. See docs/formats.md."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from gpuxai.core.explanation import Cells, Explanation, Predicted, Record, Span, Text
from gpuxai.core.findings import Interaction, Leaf, LocalTree, Rule
from gpuxai.io.atomic import atomic_file, check_destination

FORMAT = 1
_KEY = "gpuxai"
_NUMBERS = ("values", "stderr", "prediction", "base", "fidelity")
_PICTURES = ("input", "segments", "pixel_values")


class NewerFormatError(ValueError):
    """The data is sound, but a later release wrote it."""


def check_format(version: int, known: int, path: Path) -> None:
    if version > known:
        raise NewerFormatError(
            f"{str(path)!r} has format {version}, and this gpuxai reads up to {known}. Upgrade gpuxai."
        )


def encode(explanation: Explanation, source: dict[str, Any] | None = None) -> bytes:
    """`source` says which item of a run this is."""
    tensors = {name: getattr(explanation, name) for name in _NUMBERS + _PICTURES}
    if explanation.segments is not None:
        tensors["segments"] = explanation.segments.to(
            torch.uint8 if len(explanation.feature_names) <= 256 else torch.int32
        )
    header = {
        "format": FORMAT,
        "targets": explanation.targets,
        "target_names": explanation.target_names,
        "feature_names": explanation.feature_names,
        "output": explanation.output,
        "predicted": explanation.predicted._asdict(),
        "n_evals": explanation.n_evals,
        "record": asdict(explanation.record),
        "source": source,
    }
    for key, kind in (("text", Text), ("cells", Cells)):
        if isinstance(explanation.input, kind):
            header[key] = tensors.pop("input")._asdict()
    findings = {
        "rule": explanation.rule and explanation.rule._asdict(),
        "trees": explanation.trees
        and [{"leaves": [one._asdict() for one in leaves], "fidelity": fit} for leaves, fit in explanation.trees],
        "interactions": explanation.interactions
        and [[one._asdict() for one in own] for own in explanation.interactions],
    }
    header |= {key: found for key, found in findings.items() if found}
    arrays = {name: tensor.contiguous().numpy() for name, tensor in tensors.items() if tensor is not None}
    return safetensors.numpy.save(arrays, {_KEY: json.dumps(header)})


def save(explanation: Explanation, path: str | os.PathLike[str]) -> None:
    check_destination(path)
    with atomic_file(Path(path).resolve()) as file:
        file.write(encode(explanation))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    if not path.is_file():
        hint = "Open a run's folder with gpuxai.open_run." if path.is_dir() else "Check the path."
        raise FileNotFoundError(f"There is no file {str(path)!r}. {hint}")
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            check_format(header["format"], FORMAT, path)
            yield file, header
    except NewerFormatError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{str(path)!r} is not a gpuxai explanation, or is damaged or cut short ({type(error).__name__}: {error}). "
            "Give a file that Explanation.save wrote."
        ) from error


def read_source(path: Path) -> Any:
    with _opened(path) as (_, header):
        return header["source"]


def _built(kind: Any, fields: dict[str, Any]) -> Any:
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})


def read(path: Path, pictures: bool) -> Explanation:
    with _opened(path) as (file, header):
        present = set(file.keys()) & set(_NUMBERS + _PICTURES if pictures else _NUMBERS)
        tensors: dict[str, Any] = {"stderr": None, "fidelity": None}
        tensors |= {name: torch.from_numpy(file.get_tensor(name)) for name in present}
        if "segments" in tensors:
            tensors["segments"] = tensors["segments"].long()
        if text := header.get("text"):
            tensors["input"] = Text(text["text"], tuple(Span(*span) for span in text["spans"]), tuple(text["read"]))
        if cells := header.get("cells"):
            tensors["input"] = _built(Cells, cells)
        if rule := header.get("rule"):
            tensors["rule"] = _built(Rule, rule)
        if trees := header.get("trees"):
            tensors["trees"] = tuple(
                LocalTree(tuple(_built(Leaf, one) for one in t["leaves"]), t["fidelity"]) for t in trees
            )
        if pairs := header.get("interactions"):
            tensors["interactions"] = tuple(tuple(_built(Interaction, one) for one in own) for own in pairs)
        explanation = Explanation(
            **tensors,
            targets=tuple(header["targets"]),
            target_names=tuple(header["target_names"]),
            feature_names=tuple(header["feature_names"]),
            output=header["output"],
            predicted=Predicted(**header["predicted"]),
            n_evals=header["n_evals"],
            record=_built(Record, header["record"]),
        )
        if explanation.values.shape != (len(explanation.targets), len(explanation.feature_names)):
            raise ValueError("the values do not match the targets and features")
        return explanation


def load(path: str | os.PathLike[str]) -> Explanation:
    """Open a file that `Explanation.save` wrote. It needs no model, and runs no code from the file."""
    return read(Path(path), pictures=True)
