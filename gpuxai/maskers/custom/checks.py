"""Finding the usual mistakes in a user's masker, without a model call."""

from collections.abc import Callable, Iterable, Mapping, Set
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.features import Geometry, distinct_pairs
from gpuxai.core.masker import Masker
from gpuxai.io.arrays import as_tensor, copied

_ROUNDING_SHARE = 1e-4  # of an array's greatest entry: a batch of another size may round differently
_ROUNDING_EPSILONS = 4  # or this many times the machine epsilon of a 16-bit dtype


def checked_names(masker: Masker) -> tuple[str, ...]:
    owner = type(masker).__name__
    remedy = "Set it to a list with a name for each feature, on the class or in __init__."
    if "feature_names" not in dir(masker):  # hasattr would hide an error inside a property
        raise TypeError(f"{owner} has no feature_names. {remedy}")
    names = masker.feature_names
    if isinstance(names, str | Set) or not isinstance(names, Iterable):
        raise TypeError(f"{owner}.feature_names is a {type(names).__name__}. {remedy}")
    as_text = tuple(str(name) for name in (names.tolist() if isinstance(names, Tensor) else names))
    if not as_text:
        raise ValueError(f"{owner}.feature_names is empty, so there is nothing to explain. {remedy}")
    return as_text


class _GivenGeometry(Geometry):
    def __init__(self, neighbour_pairs: Tensor | None, hierarchy: list[tuple[int, int]] | None) -> None:
        self._neighbour_pairs = neighbour_pairs
        self._hierarchy = hierarchy

    @property
    def neighbour_pairs(self) -> Tensor | None:
        return self._neighbour_pairs

    @property
    def hierarchy(self) -> list[tuple[int, int]] | None:
        return self._hierarchy


def checked_geometry(masker: Masker, n_features: int) -> Geometry:
    owner = type(masker).__name__
    pairs = _pairs_from(masker.neighbour_pairs, f"{owner}.neighbour_pairs")
    if pairs is not None:
        if ((pairs < 0) | (pairs >= n_features)).any():
            raise ValueError(f"{owner}.neighbour_pairs must hold indices of features, from 0 to {n_features - 1}.")
        pairs = distinct_pairs(pairs)

    merges = _pairs_from(masker.hierarchy, f"{owner}.hierarchy")
    if merges is None:
        return _GivenGeometry(pairs, None)
    uses_each_node_once = sorted(merges.flatten().tolist()) == list(range(2 * n_features - 2))
    made_so_far = n_features + torch.arange(len(merges))[:, None]
    if not uses_each_node_once or (merges >= made_so_far).any():
        raise ValueError(
            f"{owner}.hierarchy must give {n_features - 1} merges that join all features into one. Each joins two "
            f"nodes that are not yet merged: features, or the results of earlier merges, numbered from {n_features}."
        )
    return _GivenGeometry(pairs, [(left, right) for left, right in merges.tolist()])


def _pairs_from(method: Any, subject: str) -> Tensor | None:
    """What an optional method of the masker returns, as `[N, 2]`."""
    if not callable(method):
        raise TypeError(f"{subject} must be a method, not a {type(method).__name__}. Rename it if it is your own data.")
    returned = method()
    if returned is None:
        return None
    rows = returned.tolist() if isinstance(returned, Tensor | np.ndarray) else list(returned)
    if not all(np.shape(row) == (2,) and np.asarray(row).dtype.kind in "iu" for row in rows):
        raise ValueError(f"{subject} must return pairs of indices, such as [(0, 1), (1, 2)], or None.")
    return torch.tensor(rows, dtype=torch.long).reshape(-1, 2)


def check_n_rows(batch: Any, n_masks: int, owner: str) -> None:
    """A tuple or a mapping is not checked, as its parts may be shared by all rows, or join them, as a graph's do."""
    if batch is None:
        raise TypeError(f"{owner}.render returned None. Return the model's batch, with a row for each mask.")
    if isinstance(batch, list):
        shape = [len(batch)]
    elif hasattr(batch, "shape"):  # a tensor, an array or a data frame
        shape = list(batch.shape)
    else:
        return
    if shape[:1] != [n_masks]:
        raise ValueError(
            f"{owner}.render was given {n_masks} mask(s), and returned shape {shape}. Return a row for each mask, "
            "along the first axis. Several arrays go in a tuple or a dict."
        )


def checked_renders(render: Callable[[Tensor], Any], n_features: int, owner: str, input: Any) -> list[Any]:
    """Render all, half and none of the features, and refuse results that cannot be right. Gives those three batches."""
    keep_all = torch.ones(n_features, dtype=torch.bool)
    masks = torch.stack([keep_all, torch.arange(n_features) % 2 == 0, ~keep_all])
    with torch.no_grad():
        # Each batch is copied, in case the masker writes them all into one buffer.
        alone = [copied(render(mask)) for mask in masks.split(1)]
        together = copied(render(masks))
        again = [copied(render(mask)) for mask in masks.split(1)]

    if any(_rows_differ(first, second, 0, 1) for first, second in zip(alone, again, strict=True)):
        raise ValueError(
            f"{owner}.render gave two different results for one mask. It must not change the masker's own data, so "
            "work on a copy. For a random fill, draw it once in __init__, from a seeded generator."
        )
    if any(_rows_differ(batch, together, row, len(masks)) for row, batch in enumerate(alone)):
        raise ValueError(
            f"{owner}.render gave a mask another result among other masks than alone. "
            "Make each row from its own mask only, with no mean, maximum or random draw across the batch."
        )
    whole, _, empty = alone
    if _is_the_input(empty, input) and not _is_the_input(whole, input):
        raise ValueError(
            f"{owner}.render gives the input itself when every entry of the mask is false. "
            "True means that a feature is kept, so hide those that are false."
        )
    return alone


def arrays_in(batch: Any) -> list[Tensor]:
    """The parts of a batch that are arrays of numbers, as tensors. A data frame gives its columns of numbers."""
    if isinstance(batch, Tensor):
        return [batch] if batch.layout == torch.strided and batch.ndim else []
    if hasattr(batch, "iloc"):
        return arrays_in((batch.select_dtypes("number") if batch.ndim == 2 else batch).to_numpy())
    if isinstance(batch, np.ndarray):
        is_numeric = batch.dtype.kind in "biufc" and batch.ndim > 0
        return [as_tensor(batch)] if is_numeric else []
    if isinstance(batch, Mapping):
        return arrays_in(tuple(batch.values()))
    if isinstance(batch, tuple):
        return [array for part in batch for array in arrays_in(part)]
    return []


def _rows_differ(alone: Any, batch: Any, row: int, n_rows: int) -> bool:
    """Whether a batch of one is known to differ from a row of a batch of `n_rows`."""
    if isinstance(alone, list) and isinstance(alone[0], str):
        return bool(alone[0] != batch[row])
    for single, array in zip(arrays_in(alone), arrays_in(batch), strict=False):
        # Rows of different shapes may only be padded differently.
        is_comparable = len(single) == 1 and len(array) == n_rows and single.shape[1:] == array.shape[1:]
        # Integers in one part of several may be positions in the batch.
        may_be_positions = row > 0 and isinstance(batch, Mapping | tuple) and not array.is_floating_point()
        if is_comparable and not may_be_positions and not _nearly_equal(single[0], array[row]):
            return True
    return False


def _is_the_input(batch: Any, input: Any) -> bool:
    """Whether a batch of one is known to hold just the input."""
    if isinstance(input, str):
        return isinstance(batch, list) and isinstance(batch[0], str) and batch[0] == input
    if isinstance(input, list | tuple) and all(isinstance(entry, Real) for entry in input):
        input = np.array(input)
    rows, inputs = arrays_in(batch), arrays_in(input)
    if len(rows) != 1 or len(inputs) != 1 or rows[0].shape != (1, *inputs[0].shape):
        return False
    return _nearly_equal(rows[0][0], inputs[0])


def _nearly_equal(array: Tensor, other: Tensor) -> bool:
    array, other = array.detach().cpu(), other.detach().cpu()
    if not (array.is_floating_point() or array.is_complex()):
        return bool((array == other).all())
    share = max(_ROUNDING_SHARE, _ROUNDING_EPSILONS * torch.finfo(array.dtype).eps)
    sizes = array.abs().nan_to_num(nan=0, posinf=0)
    allowed = share * float(sizes.max()) if sizes.numel() else 0.0
    return torch.allclose(array, other.to(array.dtype), rtol=0, atol=allowed, equal_nan=True)
