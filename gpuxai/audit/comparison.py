"""Several methods on the same images, side by side."""

import csv
import inspect
import io
import os
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuxai.audit.faithfulness import Curves, curves
from gpuxai.audit.heatmaps import agreement, explanation_per_pixel
from gpuxai.audit.images import image_factory, settled_masker, with_fill_of
from gpuxai.core.checks import as_json
from gpuxai.core.explanation import Explanation
from gpuxai.core.method import Method
from gpuxai.explainers.explainer import Explainer
from gpuxai.explainers.progress import progress_bar
from gpuxai.io.atomic import atomic_file, check_destination
from gpuxai.maskers.image.factory import Image
from gpuxai.methods import resolve

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_METHODS = ("shap", "lime", "partition", "rise", "gradcam")
_MOST_PICTURES = 8  # the images whose explanations are kept, to be plotted
_RANDOM_ORDERS = 2  # for each image, to show what the areas are by chance
_RANDOM_LABEL = "random order"

# The heading and number format of each field of `Score`.
_COLUMNS = {
    "method": "",
    "deletion (low is good)": ".3f",
    "insertion (high is good)": ".3f",
    "stability": ".2f",
    "model calls": ",.0f",
    "seconds": ".2f",
}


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
    """The result of `compare`. It prints as a table."""

    scores: list[Score]
    explanations: list[dict[str, Explanation]]  # by method, for the first few images

    def __repr__(self) -> str:
        rows = [list(_COLUMNS), *map(_cells, self.scores)]
        label_width, *number_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = []
        for label, *numbers in rows:
            cells = [label.ljust(label_width), *map(str.rjust, numbers, number_widths)]
            lines.append("  ".join(cells).rstrip())
        return "\n".join(lines)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the scores, with a row for each method."""
        check_destination(path)
        text = io.StringIO()
        csv.writer(text).writerows([Score._fields, *self.scores])
        with atomic_file(Path(path)) as file:
            file.write(text.getvalue().encode())

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """The heatmaps side by side, for up to eight images."""
        from gpuxai.plots.judging import plot_side_by_side

        return plot_side_by_side(self.explanations, path)


def compare(
    explainer: Explainer,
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

    Args:
        explainer: an `ImageExplainer`, or any `Explainer` whose masker is a `gpuxai.maskers.Image`.
        methods: names, options such as `gpuxai.Lime(top_k=5)`, or methods of your own. By default they are those of
            `DEFAULT_METHODS` that the explainer's options allow.
        budget: applies to every method that chooses how many masks to use. By default each has its own.
    """
    factory = image_factory(explainer, "compare")
    if methods is None:
        methods = [name for name in DEFAULT_METHODS if factory.objection(resolve(name)) is None]
    by_label = _by_label(methods)
    images = _listed(factory, images)
    # Gradient methods go first: they are quick, and it is they that may refuse a model.
    running_order = sorted(by_label, key=lambda label: by_label[label].requirements().reads != "gradients")

    measurements: dict[str, list[tuple[float, ...]]] = {label: [] for label in [*by_label, _RANDOM_LABEL]}
    to_plot = []
    with progress_bar(progress, len(images) * len(by_label), "explanation") as advance:
        for index, image in enumerate(images):
            # Areas can be compared only under one fill, and `fill="auto"` might choose another for each method.
            masker = settled_masker(explainer, factory(image, preprocessed=preprocessed), target)
            judge = _Judge(with_fill_of(explainer, masker), factory, target, budget, seed, preprocessed)
            explanations = {}
            for label in running_order:
                trial = judge.trial(image, by_label[label], warm_up=index == 0, with_chance=label == running_order[0])
                explanations[label] = trial.explanation
                measurements[label].append(trial.measurements())
                chance = trial.curves.random_area
                if chance is not None:
                    measurements[_RANDOM_LABEL].append((chance, chance))
                advance(1)
            if index < _MOST_PICTURES:
                to_plot.append({label: explanations[label] for label in by_label})
    return Comparison([_mean_score(label, rows) for label, rows in measurements.items()], to_plot)


class _Trial(NamedTuple):
    """One method on one image."""

    explanation: Explanation
    curves: Curves
    stability: float
    seconds: float

    def measurements(self) -> tuple[float, ...]:
        """In the order of the fields of `Score`."""
        areas = (self.curves.deletion_area, self.curves.insertion_area)
        return (*areas, self.stability, self.explanation.n_evals, self.seconds)


@dataclass(frozen=True)
class _Judge:
    """The options that all trials on one image share."""

    explainer: Explainer
    factory: Image
    target: int | str | None
    budget: int | None
    seed: int
    preprocessed: bool

    def trial(self, image: Any, method: Method, *, warm_up: bool, with_chance: bool) -> _Trial:
        """Explain an image and judge the result. `with_chance` adds the curves of random orders."""
        budget = self._budget_for(image, method)
        # The other seed comes first, and so takes any imports and compilation out of the timing.
        reseeded = None
        if method.seeded or warm_up:
            reseeded = self._explain(image, method, budget, self.seed + 1)
        start = time.perf_counter()
        explanation = self._explain(image, method, budget, self.seed)
        seconds = time.perf_counter() - start

        judged = curves(
            self.explainer,
            image,
            explanation,
            target=self.target,
            n_random=_RANDOM_ORDERS if with_chance else 0,
            seed=self.seed,
            preprocessed=self.preprocessed,
        )
        stability = agreement([explanation_per_pixel(explanation), explanation_per_pixel(reseeded or explanation)])
        return _Trial(explanation, judged, stability, seconds)

    def _budget_for(self, image: Any, method: Method) -> int | None:
        """The shared budget, or None for a method that uses no masks or, like occlusion, a fixed number of them."""
        if self.budget is None or method.requirements().reads != "outputs":
            return None
        budgets = method.budgets(self.factory(image, method, preprocessed=self.preprocessed).features)
        if budgets.least == budgets.most:
            return None
        return self.budget

    def _explain(self, image: Any, method: Method, budget: int | None, seed: int) -> Explanation:
        return self.explainer.explain(
            image, method, target=self.target, budget=budget, seed=seed, progress=False, preprocessed=self.preprocessed
        )


def _listed(factory: Image, images: Iterable[Any]) -> list[Any]:
    factory.check_several(images)
    is_one_path = isinstance(images, str | os.PathLike)
    listed = [] if is_one_path else list(images)
    if not listed:
        raise ValueError("compare takes a list of at least one image.")
    return listed


def _by_label(methods: Sequence[str | Method]) -> dict[str, Method]:
    if isinstance(methods, str | Method):
        methods = [methods]
    resolved = [resolve(method) for method in methods]
    by_label = {_label(method): method for method in resolved}
    if not resolved or len(by_label) < len(resolved):
        raise ValueError("Name at least one method to compare, and each only once.")
    return by_label


def _label(method: Method) -> str:
    """Its name, and each option that is not its constructor's default, as in "lime top_k=5"."""
    parameters = inspect.signature(type(method)).parameters.values()
    defaults = {each.name: as_json(each.default) for each in parameters if each.default is not each.empty}
    words = [method.name]
    for name, value in method.recorded_options().items():
        if name not in defaults or value != defaults[name]:
            words.append(f"{name}={value}")
    return " ".join(words)


def _mean_score(label: str, rows: list[tuple[float, ...]]) -> Score:
    means = [statistics.fmean(column) for column in zip(*rows, strict=True)]
    return Score(label, *means)


def _cells(score: Score) -> list[str]:
    pairs = zip(score, _COLUMNS.values(), strict=True)
    return ["" if value is None else format(value, number_format) for value, number_format in pairs]
