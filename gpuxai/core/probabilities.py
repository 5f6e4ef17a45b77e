"""What a table of scores `[N, C]` shows about whether it holds probabilities."""

from torch import Tensor

_RANGE_SLACK = 1e-6  # a mean of probabilities may round to just outside 0 to 1
_SUM_TOLERANCE = 0.02  # a softmax in 16 bits, or probabilities that were rounded, miss 1 by less


def out_of_unit_range(scores: Tensor) -> Tensor:
    """For each score, whether it cannot be a probability."""
    return (scores < -_RANGE_SLACK) | (scores > 1 + _RANGE_SLACK)


def in_unit_range(scores: Tensor) -> bool:
    return not out_of_unit_range(scores).any()


def rows_sum_to_one(scores: Tensor, tolerance: float = _SUM_TOLERANCE) -> bool:
    """Whether there are several columns, and every row of them sums to 1."""
    return scores.shape[1] > 1 and bool(((scores.double().sum(1) - 1).abs() <= tolerance).all())


def are_class_probabilities(scores: Tensor) -> bool:
    """Whether each row is a distribution over classes."""
    return in_unit_range(scores) and rows_sum_to_one(scores)
