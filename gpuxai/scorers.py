"""Ready-made `output=` functions, for targets that are not classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuxai.core.checks import whole_number
from gpuxai.core.region import RegionScorer
from gpuxai.io.arrays import as_tensor


def _part(result: Any, names: Sequence[str], scorer: str) -> Tensor:
    """The first of the named parts that a model's result has."""
    for name in names:
        part = result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)
        if isinstance(part, Tensor):
            return part.float()
    raise TypeError(f"{scorer} needs the model to return {' or '.join(names)}; a {type(result).__name__} came without.")


def _check_label(label: int, n_classes: int) -> None:
    if label >= n_classes:
        raise ValueError(f"Label {label} is out of range: the model has {n_classes} classes, numbered from 0.")


class Box:
    """How well a DETR-style detector still finds one object: the best query's class probability times its overlap.

    Args:
        box: centre x, centre y, width and height, as shares of the model's input, like a row of `pred_boxes`.
        label: the object's class index.
        sigmoid: whether classes are scored by sigmoids, as in Deformable DETR and RT-DETR, and not by a softmax with a
            last class for "no object". It is needed for all but Hugging Face's DETR, YOLOS and Table Transformer.
    """

    def __init__(self, box: Sequence[float] | Tensor, label: int, *, sigmoid: bool | None = None) -> None:
        self.sigmoid = sigmoid
        self.box = torch.as_tensor(box, dtype=torch.float32).detach().cpu().flatten()
        self.label = whole_number("label", int(label) if isinstance(label, Tensor) else label, 0)
        if len(self.box) != 4 or not ((self.box >= 0) & (self.box <= 1)).all() or not self.box[2:].all():
            raise ValueError(
                f"A box is centre x, centre y, width and height, each from 0 to 1; not {self.box.tolist()}."
            )

    def __call__(self, result: Any) -> Tensor:
        logits, boxes = _part(result, ["logits"], "Box"), _part(result, ["pred_boxes"], "Box")
        _check_label(self.label, logits.shape[2])
        if self.sigmoid is None and not type(result).__name__.startswith(("Detr", "Yolos", "TableTransformer")):
            raise ValueError(
                "Detectors differ in how they score classes. Pass Box(..., sigmoid=True), or False for a softmax."
            )
        probabilities = logits.sigmoid() if self.sigmoid else logits.softmax(2)
        self.box = box = self.box.to(boxes.device)
        low = torch.maximum(boxes[..., :2] - boxes[..., 2:] / 2, box[:2] - box[2:] / 2)
        high = torch.minimum(boxes[..., :2] + boxes[..., 2:] / 2, box[:2] + box[2:] / 2)
        common = (high - low).clamp_min(0).prod(2)
        overlap = common / (boxes[..., 2:].prod(2) + box[2:].prod() - common)
        return (probabilities[:, :, self.label] * overlap).amax(1)


class Region(RegionScorer):
    """A segmentation model's mean probability of one class over a region. One channel is read as a sigmoid.

    Args:
        mask: `[H, W]`, true in the region, over the model's input at any resolution. A mask over the photo is
            refused unless `preprocess` only resizes that.
        label: the class index.
        over_input: the mask is over the model's input, though its size would suit the photo too.
    """

    def __init__(self, mask: Any, label: int = 0, *, over_input: bool = False) -> None:
        self.mask = as_tensor(mask).float()
        self.over_input = over_input
        self.label = whole_number("label", int(label) if isinstance(label, Tensor) else label, 0)
        if self.mask.ndim not in (2, 3) or not self.mask.any() or not ((self.mask >= 0) & (self.mask <= 1)).all():
            raise ValueError("The mask must be [H, W], or [Z, H, W] for a volume, of booleans, and true somewhere.")

    def __call__(self, result: Any) -> Tensor:
        logits = result.float() if isinstance(result, Tensor) else _part(result, ["logits", "out"], "Region")
        if logits.ndim != self.mask.ndim + 2:
            raise ValueError(f"Region needs a map of logits per class, but the model gave shape {list(logits.shape)}.")
        _check_label(self.label, logits.shape[1])
        self.mask = self.mask.to(logits.device)
        weights = F.interpolate(self.mask[None, None], logits.shape[2:], mode="area")[0, 0]
        probabilities = logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
        return (probabilities[:, self.label] * weights).flatten(1).sum(1) / weights.sum()


class Similarity:
    """The cosine between the model's embedding and a reference, or with `[T, E]` each of several.

    Args:
        reference: an embedding, or the model's own result on another image.
    """

    def __init__(self, reference: Any) -> None:
        self.reference = F.normalize(torch.atleast_2d(self._embedding(reference)).detach().cpu(), dim=1)

    @staticmethod
    def _embedding(result: Any) -> Tensor:
        if isinstance(result, Tensor | list) or hasattr(result, "__array__"):
            return torch.as_tensor(result).float()
        return _part(result, ["image_embeds", "pooler_output"], "Similarity")

    def __call__(self, result: Any) -> Tensor:
        embedding = self._embedding(result).flatten(1)
        if embedding.shape[1] != self.reference[0].numel():
            raise ValueError(
                f"The embedding has {embedding.shape[1]} numbers, and the reference {self.reference[0].numel()}. "
                "Make the reference with the same model."
            )
        self.reference = self.reference.to(embedding.device)
        return F.normalize(embedding, dim=1) @ self.reference.flatten(1).T
