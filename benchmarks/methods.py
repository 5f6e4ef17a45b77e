"""The methods beyond SHAP and LIME: against their peers, and against each other."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import captum.attr
import shap
import timm
import torch
from PIL import Image
from torch import Tensor, nn

import gpuxai
from benchmarks import subjects
from benchmarks.dataset import crops
from benchmarks.harness import OUT, Setting, Table, race, seconds
from gpuxai.core.masker import default_batch_size
from gpuxai.engine.variants import Variant
from gpuxai.io.folder import Folder
from gpuxai.io.images import read_image

PLAIN = gpuxai.Shap(estimator="regression")


def _network(name: str, small_name: str, setting: Setting, **small: Any) -> nn.Module:
    """Trained weights, unless offline: on a GPU, or in a rehearsal. Without them, only the times mean anything."""
    torch.manual_seed(0)
    if setting.small:
        return timm.create_model(small_name, **small).eval()
    return timm.create_model(name, pretrained=setting.device.type == "cpu").eval().to(setting.device)


def _images(setting: Setting, count: int) -> list[Tensor]:
    pictures: Iterator[Image.Image] = crops(256)
    if setting.images is not None:
        pictures = (read_image(setting.images / name) for name in Folder(setting.images).names())
    side, count = (32, 1) if setting.small else (224, count)
    return [subjects.preprocess(picture, side).to(setting.device) for picture in itertools.islice(pictures, count)]


@torch.no_grad()
def shap_partition(network: nn.Module, image: Tensor, target: int, budget: int) -> Any:
    """shap's Partition explainer with the same fill, the image's mean colour."""
    pixels = image.permute(1, 2, 0).cpu().numpy()

    def predict(batch: Any) -> Any:
        return network(torch.from_numpy(batch).float().permute(0, 3, 1, 2).to(image.device)).softmax(1).cpu().numpy()

    masker = shap.maskers.Image(pixels.mean((0, 1), keepdims=True) + 0 * pixels)
    explainer = shap.PartitionExplainer(predict, masker)
    batch_size = min(default_batch_size(image.shape, image.device), 50)
    return explainer(pixels[None], max_evals=budget, batch_size=batch_size, outputs=[target], silent=True).values


def partition(setting: Setting) -> Iterator[Table]:
    """Our probes count as calls, so the peer gets as many more."""
    network, device = _network("resnet18", "test_resnet", setting), setting.device
    explainer, images = gpuxai.ImageExplainer(network, fill="mean", output="softmax"), _images(setting, 20)
    shap_partition(network, images[0], 0, 10)  # compiles with numba
    figures: dict[str, list[tuple[float, ...]]] = {"gpuxai": [], "shap Partition": [], "random order": []}
    for image in images:
        found: list[Any] = []
        spent = seconds(lambda: found.append(explainer.explain(image, "partition", budget=100)), device)  # noqa: B023
        target, calls = found[0].targets[0], found[0].n_evals
        peer_spent = seconds(lambda: found.append(shap_partition(network, image, target, calls)), device)  # noqa: B023
        for name, heatmap, time_ in zip(figures, found, (spent, peer_spent), strict=False):
            judged = gpuxai.audit.curves(
                explainer, image, heatmap, target=target, steps=20, n_random=int(name == "gpuxai")
            )
            figures[name].append((judged.deletion_area, judged.insertion_area, time_, calls))
            figures["random order"] += [] if judged.random_area is None else [(judged.random_area,) * 2]
    columns = ("deletion area", "insertion area", "seconds", "model calls")
    means = {name: map(statistics.fmean, zip(*rows, strict=True)) for name, rows in figures.items()}
    rows = [{"": name} | dict(zip(columns, values, strict=False)) for name, values in means.items()]
    yield Table(f"Partition on ResNet-18, means over {len(images)} photos", rows)


def occlusion(setting: Setting) -> Iterator[Table]:
    network, (image,) = _network("resnet18", "test_resnet", setting), _images(setting, 1)
    explainer, stride = gpuxai.ImageExplainer(network, fill="mean", output="softmax"), image.shape[1] // 14
    target = explainer.explain(image, "occlusion").targets[0]
    peer = functools.partial(
        captum.attr.Occlusion(lambda batch: network(batch).softmax(1)).attribute,
        image[None],
        sliding_window_shapes=(3, 3 * stride, 3 * stride),
        strides=(3, stride, stride),
        baselines=image.mean((1, 2), keepdim=True).expand_as(image)[None],
        target=target,
        perturbations_per_eval=default_batch_size(image.shape, image.device),
    )
    times = race({"gpuxai": lambda: explainer.explain(image, "occlusion"), "captum": peer}, 3, setting.device)
    yield Table("Seconds for occlusion on ResNet-18", [times | {"speed-up": times["captum"] / times["gpuxai"]}])


def _share_in_model(
    work: Callable[[], gpuxai.Explanation], setting: Setting
) -> tuple[gpuxai.Explanation, dict[str, Any]]:
    """The model is timed where the engine calls it, so that the tuned variant is the one that runs."""
    inside, make_runner = [0.0], Variant.runner

    def timed_runner(variant: Variant, **options: bool) -> Any:
        runner = make_runner(variant, **options)

        def forward(batch: Tensor, n_rows: int) -> Tensor:
            scores: list[Tensor] = []
            inside[0] += seconds(lambda: scores.append(runner.forward(batch, n_rows)), setting.device)
            return scores[0]

        return replace(runner, forward=forward)

    with mock.patch.object(Variant, "runner", timed_runner):
        start, result = time.perf_counter(), work()
        spent = time.perf_counter() - start
    return result, {"model calls": result.n_evals, "seconds": spent, "share in the model": inside[0] / spent}


def forward_share(setting: Setting) -> Iterator[Table]:
    network, (image,) = _network("resnet50", "test_resnet", setting), _images(setting, 1)
    explainer = gpuxai.ImageExplainer(network, fill="mean", output="softmax")
    rows, budget = [], None if setting.device.type == "cuda" else 200
    explainer.explain(image, "partition", budget=8)
    for method in ("shap", "lime", "banzhaf", "partition", "occlusion", "rise"):
        own = None if method in ("partition", "occlusion") else budget
        work = functools.partial(explainer.explain, image, method, budget=own)
        rows.append({"method": method} | _share_in_model(work, setting)[1])
    yield Table("The share of a ResNet-50 explanation that is forward passes", rows)


def anchors(setting: Setting) -> Iterator[Table]:
    explainer = gpuxai.ImageExplainer(_network("resnet18", "test_resnet", setting), fill="mean", output="softmax")
    rows = []
    for name in ("chelsea.png", "coffee.png"):
        image = subjects.preprocess(subjects.photo(name), 32 if setting.small else 224)
        result, row = _share_in_model(functools.partial(explainer.explain, image, "anchors"), setting)
        assert result.rule is not None
        rule = {"regions": len(result.rule.features), "precision": result.rule.precision, "found": result.rule.found}
        rows.append({"photo": name} | rule | row)
    yield Table("Anchors on ResNet-18", rows)


def drop(setting: Setting) -> Iterator[Table]:
    on_gpu = setting.device.type == "cuda"
    name = "vit_base_patch16_224" if on_gpu else "vit_small_patch16_224"
    network, (image,) = _network(name, "test_vit", setting, img_size=32), _images(setting, 1)
    explainers = {fill: gpuxai.ImageExplainer(network, fill=fill, output="softmax") for fill in ("mean", "drop")}
    budget = 1000 if on_gpu else 150
    runs = {fill: functools.partial(one.explain, image, PLAIN, budget=budget) for fill, one in explainers.items()}
    times = race(runs, 3, setting.device)
    yield Table(
        f"Seconds for {budget:,} masks on {name}, by fill", [times | {"speed-up": times["mean"] / times["drop"]}]
    )


def choosing(setting: Setting) -> Iterator[Table]:
    """Every method at its default budget."""
    explainer = gpuxai.ImageExplainer.from_pretrained("timm/resnet18.a1_in1k", device=setting.device)
    photos = [subjects.photo(name) for name in ("chelsea.png", "motorcycle_left.png")]
    methods = ["shap", "lime", "banzhaf", "partition", "occlusion", "rise", "integrated_gradients", "gradcam", "lrp"]
    comparison = gpuxai.audit.compare(explainer, photos, methods)
    comparison.plot(OUT / "methods.png")
    rows = [
        {key: "" if value is None else value for key, value in score._asdict().items()} for score in comparison.scores
    ]
    yield Table("Every method on ResNet-18, means over two photos", rows)
