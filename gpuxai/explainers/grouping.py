"""Explaining a stream of inputs a few at a time, so that they share forward passes and solves."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from gpuxai.core.explanation import Explanation
from gpuxai.engine.engine import Engine
from gpuxai.engine.probe import Query

Error = TypeVar("Error", bound=Exception)

# A group is full at any of these: large enough that its last, short batch hardly matters, yet small enough that
# results keep coming and memory stays flat.
_MOST_INPUTS = 64
_MOST_BATCHES = 48
_MOST_ENTRIES = 1 << 24  # of the group's masks, or of its inputs


def in_groups(queries: Iterable[Query | Error], engine: Engine) -> Iterator[list[Query] | Error]:
    """Runs of inputs that can share a batch. An input that could not be prepared keeps its place, as its error."""
    group: list[Query] = []
    for query in queries:
        if group and (not isinstance(query, Query) or query.masker.batch_key != group[0].masker.batch_key):
            yield group
            group = []
        if not isinstance(query, Query):
            yield query
            continue
        group.append(query)
        if is_full(group, engine):
            yield group
            group = []
    if group:
        yield group


def is_full(group: Sequence[Query], engine: Engine) -> bool:
    masker = group[0].masker
    # The fit pads every input to the group's greatest budget and number of features.
    n_masks = len(group) * max(query.budget for query in group)
    n_mask_entries = n_masks * max(query.masker.features.count for query in group)
    n_input_entries = len(group) * math.prod(masker.shape)
    n_rows = n_masks * masker.features.backgrounds.count
    return (
        len(group) >= _MOST_INPUTS
        or n_rows >= _MOST_BATCHES * engine.batch_size(masker)
        or max(n_mask_entries, n_input_entries) >= _MOST_ENTRIES
    )


def explanations_or_errors(
    group: Sequence[Query], explain: Callable[[Sequence[Query]], list[Explanation]]
) -> Sequence[Explanation | Exception]:
    """If the group fails, each input is tried alone, so that one's fault does not cost the others their answers."""
    try:
        return explain(group)
    except Exception as error:
        if len(group) == 1:
            return [error]
    return [outcome for query in group for outcome in explanations_or_errors([query], explain)]
