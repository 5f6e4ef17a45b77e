"""What a run's table says of one item."""

from typing import NamedTuple

from torch import Tensor

from gpuxai.core.explanation import Explanation


class Row(NamedTuple):
    """One item in a run's summary. The fields from `target` on describe its first target."""

    name: str
    predicted: str
    confidence: float  # the predicted class's output
    target: str
    prediction: float
    fidelity: float | None
    relative_error: float | None
    top_feature: str
    top_value: float
    n_evals: int

    @staticmethod
    def of(name: str, explanation: Explanation) -> "Row":
        top = explanation.top(1)[0]
        return Row(
            name=name,
            predicted=explanation.predicted.name,
            confidence=explanation.predicted.value,
            target=explanation.target_names[0],
            prediction=float(explanation.prediction[0]),
            fidelity=_of_first_target(explanation.fidelity),
            relative_error=_of_first_target(explanation.relative_error),
            top_feature=top.name,
            top_value=top.value,
            n_evals=explanation.n_evals,
        )


def _of_first_target(by_target: Tensor | None) -> float | None:
    if by_target is None:
        return None
    return float(by_target[0])
