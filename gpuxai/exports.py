"""Explanations as other libraries' types."""

import importlib
from typing import Any

from gpuxai.explanation import Z95, Explanation


def import_extra(name: str) -> Any:
    """Import an optional dependency, whose extra has the same name."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ImportError(f"This needs {name}: install gpuxai's '{name}' extra, or run `pip install {name}`.") from None


def to_frame(explanation: Explanation) -> Any:
    n_targets, n_features = explanation.values.shape
    columns = {
        "target": [target for target in explanation.targets for _ in range(n_features)],
        "target_name": [name for name in explanation.target_names for _ in range(n_features)],
        "feature": list(range(n_features)) * n_targets,
        "feature_name": list(explanation.feature_names) * n_targets,
        "value": explanation.values.flatten().numpy(),
    }
    if explanation.stderr is not None:
        columns["stderr"] = explanation.stderr.flatten().numpy()
    return import_extra("pandas").DataFrame(columns)


def to_shap(explanation: Explanation) -> Any:
    """Values are `[D]` for one target and `[D, T]` for several, as shap has them."""
    single = len(explanation.targets) == 1
    values = explanation.values.T.squeeze(1).numpy()
    margin = None if explanation.stderr is None else Z95 * explanation.stderr.T.squeeze(1).numpy()
    return import_extra("shap").Explanation(
        values=values,
        base_values=explanation.base.item() if single else explanation.base.numpy(),
        feature_names=list(explanation.feature_names),
        output_names=None if single else list(explanation.target_names),
        lower_bounds=None if margin is None else values - margin,
        upper_bounds=None if margin is None else values + margin,
    )
