"""From whatever a model returns to a table of scores."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.model import UnreadableScoresError


def to_scores(returned: Any, n_rows: int) -> Tensor:
    """What a model returned for a batch of `n_rows`, as `[n_rows, C]`."""
    scores = _as_tensor(_unwrapped(returned))
    if n_rows == 1 and scores.ndim <= 1:  # a model that ends in squeeze() drops a batch axis of one
        scores = scores.reshape(1, -1)
    n_long_axes = sum(size > 1 for size in scores.shape[1:])
    if scores.shape[:1] != (n_rows,) or n_long_axes > 1 or not scores.numel():
        raise ValueError(
            f"For a batch of {n_rows} the model returned shape {list(scores.shape)}, not [{n_rows}] or "
            f"[{n_rows}, classes]. Pass output= a function that reduces it to one score or row of scores per input."
        )
    return scores.reshape(n_rows, -1)


def _unwrapped(returned: Any) -> Any:
    """The logits or the only member of a result that is a container."""
    if isinstance(returned, Mapping) and "logits" in returned:
        return returned["logits"]
    if isinstance(returned, Mapping) and len(returned) == 1:
        (returned,) = returned.values()
    elif isinstance(returned, tuple) and len(returned) == 1:
        (returned,) = returned
    return getattr(returned, "logits", returned)


def _as_tensor(returned: Any) -> Tensor:
    if isinstance(returned, Tensor):
        return returned
    if _holds_text(returned):
        raise UnreadableScoresError(
            "The model returned labels, not scores. Give its predict_proba, or an estimator that lists its classes_."
        )
    if not _has_several_parts(returned):
        array = np.array(returned)
        if array.dtype.kind in "biuf":
            return torch.from_numpy(array)
    keys = f" with keys {list(returned)}" if isinstance(returned, Mapping) else ""
    raise UnreadableScoresError(
        f"The model returned a {type(returned).__name__}{keys}, and it is not clear which part to explain. "
        "Pass a function that picks the scores, such as output=lambda result: result[0]."
    )


def _holds_text(returned: Any) -> bool:
    if isinstance(returned, np.ndarray):
        return returned.size > 0 and isinstance(returned.flat[0], str)
    return isinstance(returned, list) and len(returned) > 0 and isinstance(returned[0], str)


def _has_several_parts(returned: Any) -> bool:
    """Whether this is several results, and not a list with an entry for each row."""
    if isinstance(returned, list):
        return any(isinstance(part, Tensor) and part.ndim > 1 for part in returned)
    return isinstance(returned, Mapping | tuple)
