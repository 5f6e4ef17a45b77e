"""The background of a table's model, where a command reads it from a file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any


def background_for(model: Any, given: Any, options: dict[str, Any], source: str) -> Any:
    """The factory's own, or else a file's columns that the model takes. The options that choose it are used up."""
    from gpuxai.io.sheet import ColumnType
    from gpuxai.io.table_files import read_table

    path = options.pop("background", None)
    dropped = list(options.pop("drop", ()))
    if given is not None:
        if path or dropped:
            raise ValueError("The factory returns its own background. Leave out --background and --drop.")
        return given

    wanted = list(getattr(model, "feature_names_in_", ()))
    known = {}
    for name, categories in _categories(model, wanted):
        texts = [category for category in categories if isinstance(category, str)]
        if texts:
            known[name] = ColumnType("text", texts, has_missing=True)
        elif categories.dtype.kind in "iuf":  # one stray word must not turn these into texts, which match no category
            known[name] = ColumnType("float")
    table = read_table(Path(path or source), wanted, dropped, known)
    n_columns = table.shape[1]
    expected = getattr(model, "n_features_in_", n_columns)
    if expected != n_columns:
        raise ValueError(f"The model takes {expected} columns, and the table has {n_columns}. Name others with --drop.")
    if hasattr(model, "n_features_in_") and not wanted:  # it was fitted on an array
        options["feature_names"] = list(table)
        return table.to_numpy()
    return table


def _categories(estimator: Any, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Each of these columns that reaches a fitted scikit-learn encoder as it is, with the array of its categories.

    They tell that 02139 is a code and no number, and that NA is a country.
    """
    if not names:
        return
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import Pipeline

    if hasattr(estimator, "best_estimator_"):  # a search
        yield from _categories(estimator.best_estimator_, names)
    elif isinstance(estimator, Pipeline):
        steps = (step for _, step in estimator.steps if not isinstance(step, SimpleImputer | str | None))
        yield from _categories(next(steps, None), names)
    elif isinstance(estimator, ColumnTransformer):
        for _, transformer, _ in estimator.transformers_:
            yield from _categories(transformer, list(getattr(transformer, "feature_names_in_", ())))
    elif len(getattr(estimator, "categories_", ())) == len(names):
        yield from zip(names, estimator.categories_, strict=True)
