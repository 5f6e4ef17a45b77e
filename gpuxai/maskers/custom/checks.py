"""Finding the usual mistakes in a user's masker, without a model call."""

import copy
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.features import Geometry
from gpuxai.core.masker import Masker

_ROUNDING_SHARE = 1e-4  # of an array's greatest entry: a batch of another size may round differently
_ROUNDING_EPSILONS = 4  # or this many times the machine epsilon of a 16-bit dtype


def checked_names(masker: Masker) -> tuple[str, ...]:
    owner = type(masker).__name__
    remedy = "Set it to a list with a name for each feature, on the class or in __init__."
    if not hasattr(masker, "feature_names"):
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
        pairs = pairs[pairs[:, 0] != pairs[:, 1]].sort(1).values  # each once, whichever way round it was given
        pairs = pairs.unique(dim=0) if len(pairs) else pairs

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
    """A batch in several parts may have some that all rows share, but one at least has a row for each mask."""
    if batch is None:
        raise TypeError(f"{owner}.render returned None. Return the model's batch, with a row for each mask.")
    lengths = _lengths(batch)
    if lengths and n_masks not in lengths:
        shape = f"shape {list(batch.shape)}" if hasattr(batch, "shape") else f"{lengths[0]} rows"
        raise ValueError(
            f"{owner}.render was given {n_masks} mask(s), and returned {shape}. Return a row for each mask, "
            "along the first axis. Several arrays go in a tuple or a dict."
        )


def _lengths(batch: Any) -> list[int]:
    """The length of each part of a batch whose rows can be counted."""
    if isinstance(batch, Mapping):
        return _lengths(tuple(batch.values()))
    if isinstance(batch, tuple):
        return [length for part in batch for length in _lengths(part)]
    if isinstance(batch, list):
        return [len(batch)]
    if hasattr(batch, "shape"):  # a tensor, an array or a data frame
        return [batch.shape[0] if len(batch.shape) else 0]
    return []


def checked_renders(render: Callable[[Tensor], Any], n_features: int, owner: str, input: Any) -> list[Any]:
    """Render a few masks, and refuse results that cannot be right. The first batch returned is the whole input's."""
    keep_all = torch.ones((1, n_features), dtype=torch.bool)
    keep_half = (torch.arange(n_features) % 2 == 0)[None]
    # A masker may fill what is hidden at random, and this check must not move the user's generator.
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        whole = _snapshot(render(keep_all))
        empty = _snapshot(render(~keep_all))
        mixed = _snapshot(render(torch.cat([~keep_all, keep_half, keep_all])))
        whole_again = render(keep_all)

    if _rows_differ(whole, 0, whole_again, 0):
        raise ValueError(
            f"{owner}.render gave two different results for the mask that keeps everything. It must not change the "
            "masker's own data, so work on a copy; and only what is hidden may be random."
        )
    if _rows_differ(whole, 0, mixed, 2):
        raise ValueError(
            f"{owner}.render gave the mask that keeps everything another result among other masks than alone. "
            "Make each row from its own mask only, with no mean, maximum or index taken across the batch."
        )
    if _is_the_input(empty, input) and not _is_the_input(whole, input):
        raise ValueError(
            f"{owner}.render gives the input itself when every entry of the mask is false. "
            "True means that a feature is kept, so hide those that are false."
        )
    return [whole, empty, mixed]


def _snapshot(batch: Any) -> Any:
    """A copy, in case the masker writes every batch into one buffer."""
    if isinstance(batch, Tensor):
        return batch.detach().clone()
    return copy.deepcopy(batch) if isinstance(batch, np.ndarray | list) else batch


def arrays_in(batch: Any) -> list[Tensor]:
    """The parts of a batch that are arrays of numbers, as tensors."""
    if isinstance(batch, Tensor):
        return [batch] if batch.layout == torch.strided and batch.ndim else []
    if isinstance(batch, np.ndarray):
        return [torch.tensor(batch.astype(batch.dtype.newbyteorder("=")))] if batch.dtype.kind in "biufc" else []
    if isinstance(batch, Mapping):
        return arrays_in(tuple(batch.values()))
    if isinstance(batch, tuple):
        return [array for part in batch for array in arrays_in(part)]
    return []


def _rows_differ(batch: Any, row: int, other_batch: Any, other_row: int) -> bool:
    """Whether two rows are known to differ. Rows of different shapes may only be padded differently."""
    if isinstance(batch, list) and isinstance(batch[row], str):
        return bool(batch[row] != other_batch[other_row])
    for array, other in zip(arrays_in(batch), arrays_in(other_batch), strict=False):
        is_comparable = len(array) == 1 and len(other) == other_row + 1 and array.shape[1:] == other.shape[1:]
        if is_comparable and not _nearly_equal(array[row], other[other_row]):
            return True
    return False


def _is_the_input(batch: Any, input: Any) -> bool:
    if not (isinstance(batch, Tensor | np.ndarray) and isinstance(input, Tensor | np.ndarray)):
        return False
    rows, inputs = arrays_in(batch), arrays_in(input)
    return bool(rows and inputs) and rows[0].shape[1:] == inputs[0].shape and _nearly_equal(inputs[0], rows[0][0])


def _nearly_equal(array: Tensor, other: Tensor) -> bool:
    array, other = array.detach().cpu(), other.detach().cpu()
    if not (array.is_floating_point() or array.is_complex()):
        return bool((array == other).all())
    share = max(_ROUNDING_SHARE, _ROUNDING_EPSILONS * torch.finfo(array.dtype).eps)
    sizes = array.abs().nan_to_num(nan=0, posinf=0)
    allowed = share * float(sizes.max()) if sizes.numel() else 0.0
    return torch.allclose(array, other.to(array.dtype), rtol=0, atol=allowed, equal_nan=True)
