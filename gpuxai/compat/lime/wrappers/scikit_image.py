"""scikit-image's segmenters, with their options fixed."""

import inspect
from typing import Any

from gpuxai.core.checks import one_of


class SegmentationAlgorithm:
    """A function from an image to its segments: "quickshift", "slic" or "felzenszwalb", with scikit-image's options."""

    def __init__(self, algo_type: str, **target_params: Any) -> None:
        from skimage import segmentation

        one_of("algo_type", algo_type, ("quickshift", "slic", "felzenszwalb"))
        self.algo_type = algo_type
        self.target_fn = getattr(segmentation, algo_type)
        self.set_params(**target_params)

    def set_params(self, **params: Any) -> None:
        """Replace all options."""
        known = list(inspect.signature(self.target_fn).parameters)[1:]  # the first is the image
        if "random_seed" in params and "rng" in known:  # scikit-image renamed it
            params["rng"] = params.pop("random_seed")
        unknown = [name for name in params if name not in known]
        if unknown:
            raise TypeError(f"{self.algo_type} has no option {unknown[0]!r}. Choose from {', '.join(known)}.")
        self.target_params = params

    def __call__(self, image: Any) -> Any:
        return self.target_fn(image, **self.target_params)
