"""The lime front end beside lime: the same call and the same predict function, under each import."""

import contextlib
import functools
import io
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import lime.lime_image
import lime.lime_tabular
import lime.lime_text
import numpy as np
import skimage.segmentation
import timm
import torch
from PIL import ImageOps
from torch import nn

import gpuxai.compat.lime
from benchmarks import subjects
from benchmarks.accuracy.suite import SUITE
from benchmarks.accuracy.trials import Trial
from benchmarks.harness import Setting, Table, geometric_mean, race
from benchmarks.peers import Array
from gpuxai.compat.lime.quickshift import quickshift as our_quickshift

IMPORTS: dict[str, Any] = {"lime": lime, "gpuxai": gpuxai.compat.lime}
_SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_QUICKSHIFT_PHOTOS = ("chelsea.png", "astronaut.png", "coffee.png")
_REVIEW = (
    "The first hour drags, and the jokes rarely land, but a warm cast and one beautifully staged final scene make "
    "this uneven little film well worth your evening."
)

Call = Callable[[Any, int], object]  # from a package and a number of samples


def _quietly(call: Callable[..., Any], *args: Any) -> Any:
    with contextlib.redirect_stderr(io.StringIO()):  # lime's progress bar has no switch
        return call(*args)


def _image_call(network: nn.Module, side: int, dtype: str, device: torch.device, normalise: bool) -> Call:
    picture = np.array(ImageOps.fit(subjects.photo("chelsea.png"), (side, side)))
    white = 255 if dtype == "uint8" else 1
    image = picture if dtype == "uint8" else (picture / 255).astype(dtype)
    mean, spread = (white * torch.tensor(values, device=device)[:, None, None] for values in subjects.IMAGENET)
    network = network.eval().to(device)

    @torch.no_grad()
    def predict(images: Array) -> Any:
        batch = torch.from_numpy(images).to(device).permute(0, 3, 1, 2)
        return network((batch - mean) / spread if normalise else batch).softmax(1).cpu().numpy()

    return lambda package, n: package.lime_image.LimeImageExplainer().explain_instance(image, predict, num_samples=n)


class _NearFree(subjects.NearFree):
    """Converts only the pixels that it reads."""

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        pixels = batch[:, :, 8::16, 8::16].flatten(1)
        scores: torch.Tensor = self.head(pixels / 255 if pixels.dtype == torch.uint8 else pixels)
        return scores


def _text_call(device: torch.device) -> Call:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(_SENTIMENT)
    network = AutoModelForSequenceClassification.from_pretrained(_SENTIMENT).eval().to(device)

    @torch.no_grad()
    def predict(texts: list[str]) -> Any:
        batches = (tokenizer(texts[i : i + 64], padding=True, return_tensors="pt") for i in range(0, len(texts), 64))
        return torch.cat([network(**batch.to(device)).logits.softmax(1) for batch in batches]).cpu().numpy()

    return lambda package, n: package.lime_text.LimeTextExplainer().explain_instance(_REVIEW, predict, num_samples=n)


def _table_call(device: torch.device, num_features: int) -> Call:
    data = np.random.default_rng(0).normal(size=(1000, 30))
    network = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)).to(device)
    explainers = {package: package.lime_tabular.LimeTabularExplainer(data) for package in IMPORTS.values()}

    @torch.no_grad()
    def predict(rows: Array) -> Any:
        return network(torch.from_numpy(rows).float().to(device)).softmax(1).cpu().numpy()

    return lambda package, n: explainers[package].explain_instance(
        data[0], predict, num_features=num_features, num_samples=n
    )


def _speed(setting: Setting) -> Table:
    device, small = setting.device, setting.small
    torch.manual_seed(0)
    side, on_gpu = 64 if small else 224, device.type == "cuda"
    resnet = timm.create_model("resnet18", pretrained=not (small or on_gpu))
    # Each has its samples, rounds and target. On a CPU the real models get fewer samples, to save minutes.
    cases = {
        "image, near-free model, uint8": (_image_call(_NearFree(side), side, "uint8", device, False), 1000, 3, 3),
        "image, near-free model, float32": (_image_call(_NearFree(side), side, "float32", device, False), 1000, 3, 3),
        "image, ResNet-18": (_image_call(resnet, side, "uint8", device, True), 1000 if on_gpu else 300, 2, 1),
        "text, DistilBERT": (_text_call(device), 5000 if on_gpu else 200, 2, 1),
        "table, small MLP": (_table_call(device, 10), 5000, 9, 1),
        "table, small MLP, num_features=5": (_table_call(device, 5), 5000, 9, 1),
    }
    rows = []
    for name, (call, samples, rounds, target) in cases.items():
        samples, rounds = (80, 1) if small else (samples, rounds)
        if rounds == 2:  # a median of more leaves out the first call by itself
            _quietly(call, lime, 12)
        calls = {who: functools.partial(_quietly, call, package, samples) for who, package in IMPORTS.items()}
        times = race(calls, rounds, device)
        rows.append(
            {"": name, "samples": samples} | times | {"speed-up": times["lime"] / times["gpuxai"], "target": target}
        )
    return Table("Seconds per explain_instance with lime's defaults, segmentation included", rows)


def _error(trial: Trial, package: Any, samples: int, seed: int) -> float:
    """The explainer sees ones hidden by zeros, from which the function reads the mask and scores the real photo."""
    segments = trial.masker.segments.numpy()
    y, x = np.unravel_index(np.unique(segments, return_index=True)[1], segments.shape)
    result = package.lime_image.LimeImageExplainer(random_state=seed).explain_instance(
        np.ones((*segments.shape, 3), np.uint8),
        lambda images: trial.pool(torch.from_numpy(images[:, y, x, 0] > 0)).softmax(1).numpy(),
        hide_color=0,
        num_samples=samples,
        segmentation_fn=lambda image: segments,
    )
    return trial.truth["lime"].error([weight for _, weight in sorted(result.local_exp[trial.target])])


def _accuracy(setting: Setting) -> Table:
    held_out = [one for one in SUITE if one.family == "50 regions" and one.model != "resnet50"]
    samples, seeds = (128, [0]) if setting.small else (1000, [0, 1])
    rows: list[dict[str, Any]] = []
    for subject in held_out[: 1 if setting.small else None]:
        trial = Trial(subject)
        errors = {
            who: statistics.mean(_quietly(_error, trial, package, samples, seed) for seed in seeds)
            for who, package in IMPORTS.items()
        }
        trial.pool.save()
        rows.append({"": subject.name} | errors | {"ratio": errors["lime"] / errors["gpuxai"]})
    rows.append({"": "geometric mean", "ratio": geometric_mean(row["ratio"] for row in rows), "target": 2.5})
    return Table(f"Relative squared error of the top class's weights at {samples:,} samples", rows)


def front_lime(setting: Setting) -> Iterator[Table]:
    yield _speed(setting)
    yield _accuracy(setting)


def quickshift(setting: Setting) -> Iterator[Table]:
    """lime's default segmentation. scikit-image's uses one thread, so ours is held to one as well."""
    sides = (224, 512)
    rounds = 5
    if setting.small:
        sides, rounds = (32, 48), 1
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        rows = [_quickshift_row(photo, side, rounds) for side in sides for photo in _QUICKSHIFT_PHOTOS]
    finally:
        torch.set_num_threads(n_threads)
    yield Table("Seconds for quickshift at lime's settings, on uint8 photos and one thread", rows)


def _quickshift_row(photo: str, side: int, rounds: int) -> dict[str, Any]:
    image = np.array(ImageOps.fit(subjects.photo(photo), (side, side)))
    calls = {
        "scikit-image": lambda: skimage.segmentation.quickshift(image, ratio=0.2, kernel_size=4, max_dist=200),
        "gpuxai": lambda: our_quickshift(image),
    }
    same = np.array_equal(calls["scikit-image"](), calls["gpuxai"]())  # this also warms both up
    times = race(calls, rounds, torch.device("cpu"))
    speed_up = times["scikit-image"] / times["gpuxai"]
    return {"photo": photo, "side": side, **times, "speed-up": speed_up, "same segments": same}
