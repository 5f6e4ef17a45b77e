"""From a dataset's label to the model's column for that class. A dataset may number its classes in its own way."""

import functools
import re
from collections.abc import Sequence

_WORDNET_ID = re.compile(r"n\d{8}")  # how ImageNet and its subsets name their folders


def column_of_class(label: int, classes: tuple[str, ...], names: Sequence[str]) -> int:
    """The column for one of a dataset's `classes`, given the `names` of all the model's columns.

    Classes are matched by name. They go by their order only if both have as many, and no name says otherwise.
    """
    matches = _matches(classes, tuple(names))
    has_same_order = all(index in columns for index, columns in enumerate(matches) if columns)
    if len(classes) == len(names) and has_same_order:
        return _by_beginnings(classes, tuple(names))[label]
    if len(matches[label]) == 1:
        return matches[label][0]
    found = "several" if matches[label] else "none"
    raise ValueError(
        f"The dataset's class {classes[label]!r} is one of {len(classes)}, and its name matches {found} of the model's "
        f"{len(names)}. Give the explainer class_names that match, or pass targets= the model's class for each input."
    )


@functools.lru_cache(maxsize=8)
def _by_beginnings(classes: tuple[str, ...], names: tuple[str, ...]) -> Sequence[int]:
    """Each class's column, if all names pair off as "cats" with "cat" or "neg" with "negative"; else its index."""
    first_names = [_synonyms(name)[0] for name in names]
    columns = []
    for own, *_ in map(_synonyms, classes):
        alike = [index for index, name in enumerate(first_names) if name.startswith(own) or own.startswith(name)]
        if len(alike) != 1 or alike[0] in columns:
            return range(len(classes))
        columns.append(alike[0])
    return columns


@functools.lru_cache(maxsize=8)
def _matches(classes: tuple[str, ...], names: tuple[str, ...]) -> list[list[int]]:
    """For each of the dataset's classes, the columns with its whole name, or else with its first synonym."""
    by_whole_name: dict[tuple[str, ...], list[int]] = {}
    by_synonym: dict[str, list[int]] = {}
    for column, name in enumerate(names):
        synonyms = _synonyms(name)
        by_whole_name.setdefault(synonyms, []).append(column)
        for synonym in set(synonyms):
            by_synonym.setdefault(synonym, []).append(column)
    return [by_whole_name.get(synonyms) or by_synonym.get(synonyms[0], []) for synonyms in map(_synonyms, classes)]


def _synonyms(name: str) -> tuple[str, ...]:
    """The comma-separated parts of a name, without regard to case, or to what a folder's name has for a space."""
    if _WORDNET_ID.fullmatch(name):
        name = _imagenet_names().get(name, name)
    return tuple(re.sub(r"[\s_-]+", " ", part).strip().casefold() for part in name.split(","))


@functools.cache
def _imagenet_names() -> dict[str, str]:
    from timm.data.imagenet_info import ImageNetInfo

    imagenet = ImageNetInfo()
    return {name: imagenet.label_name_to_description(name, detailed=False) for name in imagenet.label_names()}
