"""Several methods on the same images, side by side."""

import csv
import io
import os
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuxai.audit.faithfulness import curves
from gpuxai.audit.heatmaps import per_pixel
from gpuxai.audit.steadiness import agreement
from gpuxai.core.explanation import Explanation
from gpuxai.core.game import GradientMethod, Method
from gpuxai.explainers.image import ImageExplainer
from gpuxai.explainers.progress import progress_bar
from gpuxai.io.atomic import atomic_file, check_destination
from gpuxai.methods import Occlusion, resolve

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_METHODS = ("shap", "lime", "partition", "rise", "gradcam")
_MOST_PICTURES = 8


class Score(NamedTuple):
    """One method's means over the images. The row for a random order has only its areas."""

    method: str
    deletion: float  # lower is better
    insertion: float  # higher is better
    stability: float | None = None
    model_calls: float | None = None
    seconds: float | None = None


@dataclass(frozen=True, eq=False)
class Comparison:
    scores: list[Score]
    explanations: list[dict[str, Explanation]]  # by method, for the first few images

    def __repr__(self) -> str:
        formats = ("", ".3f", ".3f", ".2f", ",.0f", ".2f")
        rows = [["method", "deletion (low is good)", "insertion (high is good)", "stability", "model calls", "seconds"]]
        rows += [
            ["" if v is None else format(v, f) for v, f in zip(score, formats, strict=True)] for score in self.scores
        ]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for name, *rest in rows)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        check_destination(path)
        text = io.StringIO()
        csv.writer(text).writerows([Score._fields, *self.scores])
        with atomic_file(Path(path)) as file:
            file.write(text.getvalue().encode())

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """The heatmaps side by side, for up to eight images."""
        from gpuxai.plots.judging import plot_side_by_side

        return plot_side_by_side(self.explanations, path)


def _labelled(methods: Sequence[str | Method]) -> Mapping[str, Method]:
    chosen = [resolve(method) for method in ([methods] if isinstance(methods, str | Method) else methods)]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError("Name at least one method to compare, and each only once.")
    return {_label(method): method for method in chosen}


def _label(method: Method) -> str:
    """Its name, and the options that differ from the defaults."""
    defaults = vars(type(method)())
    return " ".join([method.name, *(f"{key}={value}" for key, value in vars(method).items() if value != defaults[key])])


def compare(
    explainer: ImageExplainer,
    images: Iterable[Any],
    methods: Sequence[str | Method] | None = None,
    *,
    target: int | str | None = None,
    budget: int | None = None,
    seed: int = 0,
    preprocessed: bool = False,
    progress: bool | None = None,
) -> Comparison:
    """Explain each image with each method, and judge the results by `curves` and by a second seed.

    `methods` are by default those of `DEFAULT_METHODS` that the explainer's options allow. `budget` applies to every
    method that chooses how many masks to use; by default each has its own.
    """
    usable = [name for name in DEFAULT_METHODS if explainer._objection(resolve(name)) is None]
    labelled = _labelled(usable if methods is None else methods)
    explainer._check_several(images)
    if isinstance(images, str | os.PathLike) or not (images := list(images)):
        raise ValueError("compare takes a list of at least one image.")
    rows: dict[str, list[tuple[float, ...]]] = {label: [] for label in [*labelled, "random order"]}
    kept: list[dict[str, Explanation]] = []
    with progress_bar(progress, len(images) * len(labelled), "explanation") as advance:
        for place, image in enumerate(images):
            found: dict[str, Explanation] = {}
            # Gradient methods go first: they are quick, and it is they that may refuse a model.
            for label, method in sorted(labelled.items(), key=lambda pair: not isinstance(pair[1], GradientMethod)):
                fixed = isinstance(method, GradientMethod | Occlusion)
                options: dict[str, Any] = {"target": target, "preprocessed": preprocessed}
                settings: dict[str, Any] = options | {"budget": None if fixed else budget, "progress": False}
                # The other seed comes first, and so takes any imports and compilation out of the timing.
                other = (
                    explainer.explain(image, method, seed=seed + 1, **settings) if method.seeded or not place else None
                )
                start = time.perf_counter()
                found[label] = result = explainer.explain(image, method, seed=seed, **settings)
                seconds = time.perf_counter() - start
                judged = curves(explainer, image, result, n_random=2 * (len(found) == 1), seed=seed, **options)
                steady = agreement([per_pixel(one, result.heatmap()[None]) for one in (result, other or result)])
                rows[label].append((judged.deletion_area, judged.insertion_area, steady, result.n_evals, seconds))
                if judged.random_area is not None:
                    rows["random order"].append((judged.random_area,) * 2)
                advance(1)
            kept += [{label: found[label] for label in labelled}] * (place < _MOST_PICTURES)
    return Comparison(
        [Score(label, *map(statistics.fmean, zip(*row, strict=True))) for label, row in rows.items()], kept
    )
