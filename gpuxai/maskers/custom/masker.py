"""A user's masker, behind the interface that the engine works with."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.features import Features, usual_budget
from gpuxai.core.masker import Description, DeviceMasker, Format, Masker, Rows, default_batch_size
from gpuxai.maskers.custom import checks

# A row of integers may be token ids, and one of unknown form may be anything. Either can take far more memory in
# the model than it does here, so batches of them are kept small.
_CAUTIOUS_BATCH_SIZE = {"cpu": 32, "cuda": 256}


class CustomMasker(DeviceMasker):
    """Wraps a user's masker. The constructor checks it by rendering a few masks, before any model call.

    The user's class does not extend this one, so the user's attributes may have any names.
    """

    # Nothing is known of what the numbers in this input stand for. So 16 bits are tried only on a model as large as
    # a small image network, where they save much time.
    least_work_to_tune = 25_000_000

    def __init__(self, masker: Masker, input: Any) -> None:
        self._masker = masker
        self._names = checks.checked_names(masker)
        self._geometry = checks.checked_geometry(masker, len(self._names))
        self._device = _device_of(masker)

        rendered = checks.checked_renders(self._render, len(self._names), type(masker).__name__, input)
        whole = rendered[0]
        arrays = checks.arrays_in(whole)
        self._shape = tuple(max(arrays, key=torch.numel).squeeze(0).shape) if arrays else ()
        self._batch_type = type(whole).__name__
        self._holds_floats = bool(arrays) and all(array.is_floating_point() for array in arrays)
        # Rows can share a batch with another input's if they are tensors whose shape no mask changes.
        self._batch_key: object = object()
        if all(isinstance(batch, Tensor) and batch.shape[1:] == whole.shape[1:] for batch in rendered):
            self._batch_key = (whole.shape[1:], whole.dtype, whole.device)

    @functools.cached_property
    def features(self) -> Features:
        count = len(self._names)
        return Features(count=count, default_budget=usual_budget(count), geometry=self._geometry)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def batch_key(self) -> object:
        return self._batch_key

    @property
    def device(self) -> torch.device:
        return self._device

    def batch_size(self, device: torch.device) -> int:
        size = default_batch_size(self._shape, device)
        return size if self._holds_floats else min(size, _CAUTIOUS_BATCH_SIZE[device.type])

    def describe(self) -> Description:
        return Description(feature_names=self._names, masking={"masker": type(self._masker).__name__})

    def batch_note(self, device: torch.device) -> str:
        return (
            f"gpuxai gave the model one argument: the {self._batch_type} that {type(self._masker).__name__}.render "
            f"returned, with any tensors on {device}. Render what the model takes, or wrap the model in a function "
            "that converts or unpacks it."
        )

    def renderer(self, format: Format) -> Callable[[Rows], Any]:
        def render(rows: Rows) -> Any:
            masks = rows.masks if rows.masks.device == self._device else rows.host_masks
            return _in_format(self._render(masks), format)

        return render

    def _render(self, masks: Tensor) -> Any:
        name = type(self._masker).__name__
        try:
            # The masks are copied, as `render` may write to them.
            batch = self._masker.render(masks.to(self._device, copy=True))
        except Exception as error:
            error.add_note(
                f"gpuxai called {name}.render with a boolean tensor of shape {list(masks.shape)} on {self._device}: "
                "a row for each mask, and a column for each of feature_names."
            )
            raise
        checks.check_n_rows(batch, len(masks), name)
        return batch


def _device_of(masker: Masker) -> torch.device:
    """That of the masker's tensors, or the GPU's if they are on both."""
    devices = [value.device for value in vars(masker).values() if isinstance(value, Tensor)]
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def _in_format(batch: Any, format: Format) -> Any:
    """The batch with its tensors on the model's device, and their floats in the model's dtype."""
    if isinstance(batch, Tensor):
        dtype = format.dtype if batch.is_floating_point() else None
        is_channels_last = format.channels_last and batch.ndim == 4
        layout = torch.channels_last if is_channels_last else torch.preserve_format
        return batch.to(format.device, dtype, memory_format=layout)
    if isinstance(batch, Mapping):
        parts = {key: _in_format(part, format) for key, part in batch.items()}
        return batch if _same_objects(list(parts.values()), list(batch.values())) else parts
    if isinstance(batch, list | tuple):
        entries = [_in_format(entry, format) for entry in batch]
        if _same_objects(entries, batch):
            return batch
        return type(batch)(*entries) if hasattr(batch, "_fields") else type(batch)(entries)  # a named tuple, or not
    return batch


def _same_objects(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return all(this is that for this, that in zip(these, those, strict=True))
