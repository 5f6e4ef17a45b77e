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

FORMAT = 2
_HEADER_KEY = "gpuxai"  # in the safetensors metadata
# The fields that are kept as tensors. The pictures are the large ones, which a reader may pass over.
_NUMBERS = ("values", "stderr", "prediction", "base", "fidelity")
_PICTURES = ("input", "segments", "pixel_values")
_BYTE_VALUES = 256  # up to so many features, a pixel's segment fits a byte


class NewerFormatError(ValueError):
    """The data is sound, but a later release wrote it."""


def check_format(version: int, known: int, path: Path) -> None:
    if version > known:
        raise NewerFormatError(
            f"{str(path)!r} has format {version}, and this gpuxai reads up to {known}. Upgrade gpuxai."
        )


def encode(explanation: Explanation, source: dict[str, Any] | None = None) -> bytes:
    """The whole file. `source` says which item of a run this is."""
    header = json.dumps(_header(explanation, source))
    return safetensors.numpy.save(_arrays(explanation), {_HEADER_KEY: header})


def _arrays(explanation: Explanation) -> dict[str, Any]:
    fields = {name: getattr(explanation, name) for name in _NUMBERS + _PICTURES}
    if explanation.segments is not None:
        dtype = torch.uint8 if len(explanation.feature_names) <= _BYTE_VALUES else torch.int32
        fields["segments"] = explanation.segments.to(dtype)
    if isinstance(explanation.input, Text | Cells):  # these go in the header
        del fields["input"]
    return {name: tensor.contiguous().numpy() for name, tensor in fields.items() if tensor is not None}


def _header(explanation: Explanation, source: dict[str, Any] | None) -> dict[str, Any]:
    header: dict[str, Any] = {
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
    if isinstance(explanation.input, Text):
        header["text"] = explanation.input._asdict()
    if isinstance(explanation.input, Cells):
        header["cells"] = explanation.input._asdict()
    if explanation.rule:
        header["rule"] = explanation.rule._asdict()
    if explanation.trees:
        header["trees"] = [_tree_to_json(tree) for tree in explanation.trees]
    if explanation.interactions:
        header["interactions"] = [[pair._asdict() for pair in pairs] for pairs in explanation.interactions]
    return header


def _tree_to_json(tree: LocalTree) -> dict[str, Any]:
    return {"leaves": [leaf._asdict() for leaf in tree.leaves], "fidelity": tree.fidelity}


def save(explanation: Explanation, path: str | os.PathLike[str]) -> None:
    check_destination(path)
    with atomic_file(Path(path).resolve()) as file:
        file.write(encode(explanation))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The file and its header. An error in reading either, also within the `with` block, is reported as damage."""
    if not path.is_file():
        hint = "Open a run's folder with gpuxai.open_run." if path.is_dir() else "Check the path."
        raise FileNotFoundError(f"There is no file {str(path)!r}. {hint}")
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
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
    """Which item of a run a file holds. Only the header is read."""
    with _opened(path) as (_, header):
        return header["source"]


def read(path: Path, pictures: bool) -> Explanation:
    """Without `pictures`, an image's explanation lacks its input, segments and pixel values."""
    with _opened(path) as (file, header):
        fields = _read_tensors(file, pictures) | _optional_fields(header)
        explanation = Explanation(
            **fields,
            targets=tuple(header["targets"]),
            target_names=tuple(header["target_names"]),
            feature_names=tuple(header["feature_names"]),
            output=header["output"],
            predicted=Predicted(**header["predicted"]),
            n_evals=header["n_evals"],
            record=_from_json(Record, header["record"]),
        )
        if explanation.values.shape != (len(explanation.targets), len(explanation.feature_names)):
            raise ValueError("the values do not match the targets and features")
        return explanation


def _read_tensors(file: Any, pictures: bool) -> dict[str, Any]:
    wanted = set(_NUMBERS)
    if pictures:
        wanted.update(_PICTURES)
    tensors: dict[str, Any] = {"stderr": None, "fidelity": None}
    for name in wanted.intersection(file.keys()):
        tensors[name] = torch.from_numpy(file.get_tensor(name))
    if "segments" in tensors:
        tensors["segments"] = tensors["segments"].long()
    return tensors


def _optional_fields(header: dict[str, Any]) -> dict[str, Any]:
    """Those of an explanation that only some headers hold."""
    fields: dict[str, Any] = {}
    if text := header.get("text"):
        spans = tuple(Span(*span) for span in text["spans"])
        fields["input"] = Text(text["text"], spans, tuple(text["read"]))
    if cells := header.get("cells"):
        fields["input"] = _from_json(Cells, cells)
    if rule := header.get("rule"):
        fields["rule"] = _from_json(Rule, rule)
    if trees := header.get("trees"):
        fields["trees"] = tuple(LocalTree(_all_from_json(Leaf, tree["leaves"]), tree["fidelity"]) for tree in trees)
    if interactions := header.get("interactions"):
        fields["interactions"] = tuple(_all_from_json(Interaction, pairs) for pairs in interactions)
    return fields


def _from_json(kind: Any, fields: dict[str, Any]) -> Any:
    """An instance of `kind`, with the tuples back that JSON turned to lists."""
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})


def _all_from_json(kind: Any, items: list[dict[str, Any]]) -> tuple[Any, ...]:
    return tuple(_from_json(kind, fields) for fields in items)


def load(path: str | os.PathLike[str]) -> Explanation:
    """Open a file that `Explanation.save` wrote. It needs no model, and runs no code from the file."""
    return read(Path(path), pictures=True)
