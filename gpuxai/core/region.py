"""How an image's masker knows that an `output=` function reads a region, which has to fit the model's input."""

from torch import Tensor


class RegionScorer:
    """An `output=` function whose `mask`, `[H, W]` or `[Z, H, W]`, is stretched over the whole of the model's input."""

    mask: Tensor
    over_input: bool  # the user says that it was drawn over that, and not over the photo
