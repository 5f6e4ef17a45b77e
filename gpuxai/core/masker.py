"""Maskers, which turn masks into model inputs.

A mask is a boolean row with one entry per feature, and true means kept.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from gpuxai.core.explanation import Cells, Text
from gpuxai.core.features import Features
from gpuxai.core.model import ModelAdapter

_PHOTO_ELEMENTS = 3 * 224 * 224
# On a CPU, the activations of 10 photos stay in the cache. On a GPU, 250 fill it and divide the usual budgets.
_PHOTOS_PER_BATCH = {"cpu": 10, "cuda": 250}
_MOST_ROWS_PER_BATCH = {"cpu": 2000, "cuda": 16_000}


class Masker(ABC):
    """One input, seen as features that can be hidden. Subclass it to explain a kind of input of your own.

    A subclass needs only `feature_names` and `render`:

        class Channels(gpuxai.Masker):
            feature_names = ("x", "y", "z")

            def __init__(self, signal):  # [3, time]
                self.signal = signal

            def render(self, masks):
                return self.signal * masks[:, :, None]

        gpuxai.Explainer(model, Channels).explain(signal)

    Attributes:
        feature_names: one for each of the D features. It may differ from input to input.
    """

    feature_names: Sequence[str]

    @abstractmethod
    def render(self, masks: Tensor) -> Any:
        """The model's batch, with a row for each of the masks `[B, D]`, in which true means kept.

        A row must depend on its own mask alone, with no randomness, and
        the mask that keeps everything must give the input itself.
        The masks are on the device of the masker's own tensors, and the batch is moved to the model's for you.
        """

    def neighbour_pairs(self) -> Tensor | Sequence[tuple[int, int]] | None:
        """The pairs of features that lie side by side, by index. With them, SHAP and LIME need fewer model calls."""
        return None

    def hierarchy(self) -> Sequence[tuple[int, int]] | None:
        """For Partition: the D - 1 merges that join all features into one. Merge i makes node D + i.

        By default, features that are next to each other in `feature_names` are joined first.
        """
        return None


@dataclass(frozen=True)
class Format:
    """How the model wants its batches."""

    device: torch.device
    dtype: torch.dtype | None = None  # None keeps the input's own
    channels_last: bool = False


@dataclass(frozen=True)
class Rows:
    """Part of a batch, to be rendered."""

    masks: Tensor  # [B, D], on the format's device
    host_masks: Tensor  # the same on the CPU, for what must be known without waiting for the device
    backgrounds: Tensor | None = None  # [B]: which background each row shows; with bins, the key to its random draws


@dataclass(frozen=True, kw_only=True)
class Description:
    """What an explanation says about its input. The fields are those of `Explanation` and `Record`."""

    feature_names: tuple[str, ...]
    masking: dict[str, Any] = field(default_factory=dict)
    input: Tensor | Text | Cells | None = None
    segments: Tensor | None = None
    # Which of the features have a place in a mask, if the masker leaves out those whose hiding changes nothing.
    active: Tensor | None = None


class DeviceMasker(Masker):
    """The kind of masker that the engine works with.

    It renders straight onto the model's device, in the model's dtype and layout, and can share a batch with the
    maskers of other inputs. The built-in maskers are of this kind, and a user's own is wrapped in one.
    """

    pads_rows: ClassVar[bool] = False  # its batches are `TokenIds`, whose shorter rows are padded
    least_work_to_tune: ClassVar[int] = 0  # a model of fewer multiply-adds a row runs as given, on any device

    @property
    @abstractmethod
    def features(self) -> Features:
        """What methods may know. It is read often, so subclasses cache it."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one row of the model's batch."""

    @property
    @abstractmethod
    def batch_key(self) -> object:
        """Equal for maskers whose rows can share a batch."""

    @abstractmethod
    def renderer(self, format: Format) -> Callable[[Rows], Any]:
        """Copy what is needed to the device, and return a function from rows to a new part of a batch."""

    @abstractmethod
    def describe(self) -> Description: ...

    @property
    def device(self) -> torch.device:
        """Where the user's input was."""
        return torch.device("cpu")

    @property
    def channel_axis(self) -> int | None:
        """The axis of a batch that holds an image's channels, if one does."""
        return None

    def batch_size(self, device: torch.device) -> int:
        """The rows in a batch, unless the user chooses."""
        return default_batch_size(self.shape, device)

    def join(self, parts: Sequence[Any]) -> Any:
        """The model's batch, from the parts that one or more maskers with this `batch_key` rendered."""
        return parts[0] if len(parts) == 1 else torch.cat(list(parts))

    def order(self, masks: Tensor) -> Tensor | None:
        """The order in which to run masks, where that changes their cost."""
        return None

    def batch_note(self, device: torch.device) -> str:
        """What the model was given, and what to change, for a model that fails on its first batch."""
        shape = list(self.shape)
        return f"gpuxai gave the model inputs of shape {shape} on {device}. Set device= if the model is elsewhere."

    def forms(self, model: ModelAdapter) -> Sequence["DeviceMasker"]:
        """The layouts or dtypes in which the model might want this input, in order. The first that runs is used."""
        return [self]

    def other_fills(self) -> Sequence["DeviceMasker"]:
        """The same input and features, hidden in other ways, for the engine to try if this way hides too little."""
        return []

    @property
    def feature_names(self) -> tuple[str, ...]:  # type: ignore[override]
        description = self.describe()
        if description.active is None:
            return description.feature_names
        return tuple(description.feature_names[index] for index in description.active.tolist())

    def render(self, masks: Tensor) -> Any:
        rows = Rows(masks.to(self.device), masks.cpu())
        return self.join([self.renderer(Format(self.device))(rows)])

    def neighbour_pairs(self) -> Tensor | None:
        return self.features.geometry.neighbour_pairs

    def hierarchy(self) -> Sequence[tuple[int, int]] | None:
        return self.features.geometry.hierarchy


def default_batch_size(shape: Sequence[int], device: torch.device) -> int:
    """How many rows of this shape make as much work as a batch of photos."""
    rows = _PHOTOS_PER_BATCH[device.type] * _PHOTO_ELEMENTS // max(1, math.prod(shape))
    return min(max(1, rows), _MOST_ROWS_PER_BATCH[device.type])
