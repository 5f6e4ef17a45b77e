"""What the steps of a torchvision or timm transform say about the input that it is meant for."""

from typing import Any

import torch
from torch import Tensor, nn

_UNIT_MEAN_LIMIT = 2  # a Normalize step with a smaller mean is meant for values from 0 to 1


def library_steps(transform: Any) -> list[Any]:
    """The steps of a torchvision or timm transform, with nested ones flattened. Any other transform has none."""
    is_sequential = type(transform) is nn.Sequential
    if not is_sequential and not type(transform).__module__.startswith(("torchvision.", "timm.")):
        return []
    children = transform if is_sequential else getattr(transform, "transforms", None)
    if children is None:
        return [transform]
    steps = []
    for child in children:
        steps += library_steps(child) or [child]
    return steps


def is_timms(steps: list[Any]) -> bool:
    """Whether these are the steps that timm makes for a model of colour photos."""
    return needs_colours(steps) and any(type(step).__module__.startswith("timm.") for step in steps)


def normalises_unit_range(steps: list[Any]) -> bool:
    """Whether the steps subtract a mean that is meant for values from 0 to 1, and nothing may scale the image first."""
    mean = _subtracted_mean(steps)
    return mean is not None and bool(mean.max() < _UNIT_MEAN_LIMIT)


def needs_colours(steps: list[Any]) -> bool:
    """Whether the steps normalise three channels, and none makes those. Version 2 would broadcast one in silence."""
    mean = _subtracted_mean(steps)
    makes_channels = any(type(step).__name__ in ("Grayscale", "RGB") for step in steps)
    return mean is not None and mean.numel() == 3 and not makes_channels


def _subtracted_mean(steps: list[Any]) -> Tensor | None:
    """That of the first Normalize, unless there is code of the user's among the steps, which may do anything."""
    for step in steps:
        is_user_code = not library_steps(step) or type(step).__name__ == "Lambda"
        if is_user_code:
            return None
    for step in steps:
        if hasattr(step, "mean") and hasattr(step, "std"):
            return torch.as_tensor(step.mean)
    return None
