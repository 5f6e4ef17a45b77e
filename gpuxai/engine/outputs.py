"""From whatever a model returns to the numbers being explained."""

import difflib
import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

Output = str | Callable[[Any], Any]
Target = int | str | Sequence[int | str] | Tensor | None

OUTPUTS = ("raw", "probability", "softmax", "sigmoid", "log_odds")
_RIVALS = 16  # more were no better
_LEAST_SHARE = 1e-20  # stands in for a class's probability of zero
_LEAST_PROBABILITY = 2.0**-24  # the gap below 1 in float32; with it, 0 and 1 get log-odds of equal size


def to_scores(returned: Any, n_rows: int) -> Tensor:
    """A model's output as `[N, C]`."""
    if isinstance(returned, Mapping) and ("logits" in returned or len(returned) == 1):
        returned = returned["logits"] if "logits" in returned else next(iter(returned.values()))
    elif isinstance(returned, tuple) and len(returned) == 1:
        returned = returned[0]
    returned = getattr(returned, "logits", returned)
    if not isinstance(returned, Tensor):
        several = isinstance(returned, Mapping | tuple) or (
            isinstance(returned, list) and any(isinstance(part, Tensor) and part.ndim > 1 for part in returned)
        )
        if isinstance(
            first := returned.flat if isinstance(returned, np.ndarray) else returned, np.flatiter | list
        ) and any(isinstance(one, str) for one in first[:1]):
            raise TypeError("The model returned labels, not scores. Give its predict_proba, or the estimator itself.")
        if several or (array := np.array(returned)).dtype.kind not in "biuf":
            keys = f" with keys {list(returned)}" if isinstance(returned, Mapping) else ""
            raise TypeError(
                f"The model returned a {type(returned).__name__}{keys}, and it is not clear which part to explain. "
                "Pass a function that picks the scores, such as output=lambda result: result[0]."
            )
        returned = torch.from_numpy(array)
    scores: Tensor = returned
    if n_rows == 1 and scores.ndim <= 1:  # a model that ends in squeeze() drops a batch axis of one
        scores = scores.reshape(1, -1)
    if scores.shape[:1] != (n_rows,) or sum(size > 1 for size in scores.shape[1:]) > 1 or not scores.numel():
        raise ValueError(
            f"For a batch of {n_rows} the model returned shape {list(scores.shape)}, not [{n_rows}] or "
            f"[{n_rows}, classes]. Pass output= a function that reduces it to one score or row of scores per input."
        )
    return scores.reshape(n_rows, -1)


def resolve_targets(target: Target, scores: Tensor, names: Sequence[str]) -> list[int]:
    """The columns to explain, given the scores `[C]` of the whole input and a name for each."""
    if target is None:
        return [int(scores.argmax())]
    wanted: Any = target.tolist() if isinstance(target, Tensor | np.ndarray) else target
    wanted = wanted if isinstance(wanted, Sequence) and not isinstance(wanted, str) else [wanted]
    if not wanted:
        raise ValueError("target is empty. Name at least one class, or pass None for the predicted one.")
    return [_find_name(one, names) if isinstance(one, str) else _check_index(one, len(names)) for one in wanted]


def _check_index(target: Any, n_columns: int) -> int:
    if isinstance(target, bool) or not hasattr(target, "__index__"):
        raise TypeError(f"A target must be a class index or name, not {target!r}.")
    if not 0 <= target < n_columns:
        raise ValueError(f"Target {target} is out of range: the model has {n_columns} outputs, numbered from 0.")
    return operator.index(target)


def _find_name(target: str, names: Sequence[str]) -> int:
    """Match a name exactly, or else one of its comma-separated synonyms in any case."""
    synonyms = [[part.strip() for part in [name.lower(), *name.lower().split(",")]] for name in names]
    found = [index for index, name in enumerate(names) if name == target]
    found = found or [index for index, parts in enumerate(synonyms) if target.strip().lower() in parts]
    if len(found) == 1:
        return found[0]
    if found:
        choices = "; ".join(f"{index} ({names[index]})" for index in found)
        raise ValueError(f"Target {target!r} names several classes: {choices}. Give the index.")
    close = [name for name in names if target.lower() in name.lower()][:5] or difflib.get_close_matches(target, names)
    hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "Give an index, or one of class_names."
    raise ValueError(f"No class is named {target!r}. {hint}")


def column_names(class_names: Sequence[str] | None, n_columns: int) -> Sequence[str]:
    if class_names is None:
        return ["output"] if n_columns == 1 else [f"class {index}" for index in range(n_columns)]
    if n_columns == 1 and len(class_names) == 2:  # one column scores the positive class
        return class_names[1:]
    if len(class_names) != n_columns:
        raise ValueError(f"There are {len(class_names)} class_names for {n_columns} outputs. Give one name for each.")
    return class_names


@dataclass(frozen=True)
class Readout:
    """One explanation's map from scores `[B, C]` to its targets' outputs `[B, T]`, in float64."""

    output: str
    targets: Tensor
    from_probabilities: bool  # the model has applied its own softmax or sigmoid

    @staticmethod
    def choose(output: str, targets: Tensor, probe: Tensor, gives_logits: bool) -> "Readout":
        """Decide once, from a few rows of scores, whether they are probabilities already."""
        given = output != "raw" and not gives_logits and bool(((probe >= 0) & (probe <= 1)).all())
        if given and (output == "sigmoid" or (probe.shape[1] > 1 and ((probe.sum(1) - 1).abs() > 0.02).any())):
            warnings.warn(
                "The model's scores lie from 0 to 1, so they are explained as the probabilities that they seem to be. "
                "Say so with output='raw'; or if they are logits, pass output='softmax' or output=torch.sigmoid.",
                stacklevel=2,
            )
        return Readout(output, targets, given)

    def __call__(self, scores: Tensor) -> Tensor:
        if self.output in ("probability", "softmax") and not self.from_probabilities and scores.shape[1] > 1:
            if scores.shape[1] < 16:  # a CPU vectorises along rows, and these are too short
                return scores.T.softmax(0, torch.float64).index_select(0, self.targets).T
            return scores.softmax(1, torch.float64).index_select(1, self.targets)
        chosen = scores.index_select(1, self.targets).double()
        if self.output == "raw":
            return chosen
        if self.from_probabilities:
            outputs = chosen.logit(_LEAST_PROBABILITY) if self.output == "log_odds" else chosen
            # A row that proves the decision wrong becomes NaN, which the engine reports without a wait per batch.
            return outputs.masked_fill(((scores < 0) | (scores > 1)).any(1, keepdim=True), math.nan)
        if self.output == "sigmoid" or scores.shape[1] == 1:
            return chosen if self.output == "log_odds" else chosen.sigmoid()
        scores = scores.double()
        # The other classes' share is a difference, which only the leading class could lose to rounding.
        best, leader = scores.max(1, keepdim=True)
        rest = scores.scatter(1, leader, -math.inf).logsumexp(1, keepdim=True)
        log_p = chosen - torch.logaddexp(best, rest)
        return torch.where(leader == self.targets, chosen - rest, log_p - (-log_p.exp()).log1p())


@dataclass(frozen=True)
class Rivalry:
    """Reads the log-probabilities of a softmax's targets, their chief rivals, and all other classes as one."""

    classes: Tensor  # the distinct targets, then the rivals
    from_probabilities: bool

    @staticmethod
    def choose(readout: Readout, targets: Sequence[int], probe: Tensor) -> "Rivalry | None":
        """From a few rows of scores on the host. None unless the outputs are a softmax's probabilities."""
        probe = probe.double()
        if probe.shape[1] == 1 or readout.output in ("sigmoid", "log_odds"):
            return None
        given = readout.output == "raw" or readout.from_probabilities
        if given and not ((probe >= 0).all() and ((probe.sum(1) - 1).abs() < 0.02).all()):
            return None
        own = list(dict.fromkeys(targets))
        others = (probe.clamp_min(_LEAST_SHARE).log() if given else probe).index_fill(1, torch.tensor(own), -math.inf)
        order = others.softmax(1).nan_to_num(0).mean(0).argsort(descending=True, stable=True).tolist()
        rivals = [index for index in order[: _RIVALS + len(own)] if index not in own][:_RIVALS]
        return Rivalry(torch.tensor(own + rivals, device=readout.targets.device), given)

    def __call__(self, scores: Tensor) -> Tensor:
        logits = scores.double().clamp_min(_LEAST_SHARE).log() if self.from_probabilities else scores.double()
        columns = logits.index_select(1, self.classes)
        if len(self.classes) < scores.shape[1]:
            columns = torch.cat([columns, logits.index_fill(1, self.classes, -math.inf).logsumexp(1, keepdim=True)], 1)
        return columns.log_softmax(1).clamp_min(math.log(_LEAST_SHARE))
