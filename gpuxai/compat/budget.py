"""The peers count every row that the model is given, where gpuxai's budget leaves out the probe."""

from gpuxai.engine import independence
from gpuxai.engine.probe import probe_masks
from gpuxai.estimation.sampling import safe_budget


def budget_within(n_rows: int, n_features: int) -> int:
    """The budget whose masks and probe make `n_rows` together, unless it can spare none or would enumerate."""
    if n_rows >= 2**n_features:
        return n_rows
    n_probe_rows = len(probe_masks(n_features, n_rows)) + independence.USUAL_CALLS
    least = min(n_rows, safe_budget(n_features))
    return max(n_rows - n_probe_rows, least)
