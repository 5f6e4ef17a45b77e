"""What a method returns for one input."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from gpuxai.core.findings import Interaction, LocalTree, Rule

Stop = Literal["enumerated", "tolerance", "budget"]


class Units(NamedTuple):
    """The scale of values that do not add up to the game's outputs, as a booster's add up to its margin."""

    name: str
    prediction: Tensor  # [T]: the targets' outputs on that scale
    predicted_value: float  # the predicted class's


@dataclass(frozen=True, kw_only=True)
class Attribution:
    """A method's findings for one game, as float64 CPU tensors. `Explanation` and `Record` describe the fields."""

    values: Tensor  # [T, D]
    base: Tensor  # [T]
    constant: Tensor  # [T] bool: no mask changed the output
    estimator: str
    stop: Stop
    stderr: Tensor | None = None  # [T, D]
    fidelity: Tensor | None = None  # [T]
    fallback: str | None = None
    pixel_values: Tensor | None = None  # [T, H, W]
    rule: Rule | None = None
    trees: tuple[LocalTree, ...] | None = None  # one per target
    interactions: tuple[tuple[Interaction, ...], ...] | None = None  # the same
    units: Units | None = None
    options: dict[str, Any] | None = None  # the method's, if it settled some for this input, as Grad-CAM its layer
