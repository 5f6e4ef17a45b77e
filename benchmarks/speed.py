"""The time for one explanation at an equal number of masks."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import timm
import torch
from torch import Tensor, nn

import gpuxai
from benchmarks import subjects
from benchmarks.harness import Setting, Table, geometric_mean, race, seconds
from benchmarks.peers import PEERS, Task
from gpuxai.core.masker import default_batch_size
from gpuxai.engine.devices import fast_dtypes
from gpuxai.estimation import rounds
from gpuxai.estimation.estimators import attribute_samples
from gpuxai.maskers.image.normalisation import Normalisation
from gpuxai.maskers.image.segments import segment

PLAIN = gpuxai.Shap(estimator="regression")
SURROGATE = gpuxai.Shap(estimator="surrogate")
BARE = "bare forward passes"


@dataclass(frozen=True)
class Size:
    side: int
    budget: int
    n_segments: int
    rounds: int


# On a CPU the larger models get fewer masks, so that the whole run takes about ten minutes.
MODELS = {
    "resnet18": Size(224, 200, 50, 3),
    "resnet50": Size(224, 100, 30, 3),
    "vit_base_patch16_224": Size(224, 64, 20, 2),
}
_FULL = Size(224, 1000, 50, 3)
_SMALL = Size(32, 64, 9, 1)


def peer_run(peer: Callable[[Task], Any], network: subjects.Network, image: Tensor, size: Size) -> None:
    """A peer's whole explanation of the top class's probability, with the segmenter and fill that gpuxai uses."""
    on_host = image.cpu()
    segments = segment(Normalisation.guess(on_host).undo(on_host).clamp(0, 1), "slic", size.n_segments).segments
    with torch.no_grad():
        target = int(network(image[None]).argmax())
    fill, batch_size = image.mean((1, 2), keepdim=True), default_batch_size(image.shape, image.device)
    peer(Task(lambda batch: network(batch).softmax(1), image, fill, segments, target, size.budget, batch_size))


@torch.no_grad()
def bare_forward(network: subjects.Network, batch: Tensor, n_rows: int) -> None:
    for start in range(0, n_rows, len(batch)):
        network(batch[: n_rows - start])


def ready_batch(image: Tensor, precision: str, channels_last: bool) -> Tensor:
    """A full batch that the tuned model reads without converting it."""
    batch = image.expand(default_batch_size(image.shape, image.device), -1, -1, -1)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return batch.to(batch.dtype if precision == "full" else getattr(torch, precision)).contiguous(memory_format=layout)


def _compare(name: str, network: nn.Module, size: Size, setting: Setting, extras: bool) -> dict[str, Any]:
    device = setting.device
    network = network.eval().to(device)
    image = subjects.preprocess(subjects.photo("chelsea.png"), size.side).to(device)
    build = functools.partial(gpuxai.ImageExplainer, network, n_segments=size.n_segments, fill="mean", output="softmax")
    explainer, results = build(), []
    first = seconds(lambda: results.append(explainer.explain(image, PLAIN, budget=size.budget)), device)
    precision = results[0].record.precision
    fast = subjects.tuned(network, image, precision)

    contenders: dict[str, Callable[[], object]] = {
        "gpuxai": lambda: explainer.explain(image, PLAIN, budget=size.budget)
    }
    notes = {"masks": size.budget, "precision": precision, "gpuxai, first call": first}
    if extras or name == "near-free":
        contenders["gpuxai, surrogate"] = lambda: explainer.explain(image, SURROGATE, budget=size.budget)
    if extras:
        compiled = build(compile=True)
        contenders["gpuxai, compiled"] = lambda: compiled.explain(image, PLAIN, budget=size.budget)
        notes["gpuxai, compiled, first call"] = seconds(contenders["gpuxai, compiled"], device)
    batch = ready_batch(image, precision, channels_last="resnet" in name)
    contenders[BARE] = lambda: bare_forward(fast, batch, size.budget)
    # A short run of each peer takes its imports and the kernels' selection out of the timing.
    warm_up = size if device.type == "cuda" else replace(size, budget=12, n_segments=9)
    for peer_name, peer in PEERS.items():
        for suffix, variant in (("", network), (", tuned model", fast))[: 1 if name == "near-free" else 2]:
            peer_run(peer, variant, image, warm_up)
            contenders[peer_name + suffix] = functools.partial(peer_run, peer, variant, image, size)

    times = race(contenders, size.rounds, device)
    ratios = {"speed-up over the fastest peer": min(times[peer] for peer in PEERS) / times["gpuxai"]}
    if handed := [time for contender, time in times.items() if contender.endswith("tuned model")]:
        ratios["the same, peers given the tuned model"] = min(handed) / times["gpuxai"]
    return notes | times | ratios


def _table(title: str, columns: dict[str, dict[str, Any]]) -> Table:
    rows = dict.fromkeys(row for column in columns.values() for row in column)
    return Table(title, [{"": row} | {name: column.get(row, "") for name, column in columns.items()} for row in rows])


def models(setting: Setting) -> Iterator[Table]:
    """On a GPU, which may be offline, weights are random. That is too little signal for bfloat16 to pass its probe."""
    on_gpu, columns = setting.device.type == "cuda", {}
    for name, size in ({"test_resnet": _SMALL} if setting.small else MODELS).items():
        torch.manual_seed(0)
        extras = setting.small or (on_gpu and name == "resnet50")
        network = timm.create_model(name, pretrained=not (on_gpu or setting.small))
        columns[name] = _compare(name, network, _FULL if on_gpu else size, setting, extras)
    ratio = "speed-up over the fastest peer"
    columns["geometric mean"] = {ratio: geometric_mean(column[ratio] for column in columns.values())}
    hardware = "with" if fast_dtypes(setting.device) else "without"
    yield _table(f"Seconds per explanation by plain regression, {hardware} 16-bit hardware", columns)


def overhead(setting: Setting) -> Iterator[Table]:
    size = _SMALL if setting.small else replace(_FULL, rounds=7)
    column = _compare("near-free", subjects.NearFree(size.side), size, setting, extras=False)
    yield _table("Seconds per explanation with a near-free model, segmentation included", {"near-free": column})


def fit_share(setting: Setting) -> Iterator[Table]:
    """How much of a default explanation of ResNet-50, in its own float32, is the estimator's arithmetic."""
    build = functools.partial(
        gpuxai.ImageExplainer.from_pretrained, "timm/resnet50.a1_in1k", precision="full", device=setting.device
    )
    photo = subjects.photo("chelsea.png")
    fit_times: list[float] = []

    def timed_fit(*arguments: Any) -> Any:
        results = []
        fit_times.append(seconds(lambda: results.append(attribute_samples(*arguments)), setting.device))
        return results[0]

    rows = []
    build().explain(photo, budget=64, progress=False)  # warm up
    for n_segments, budget in ((50, 64), (50, 128), (50, 256), (50, 1000), (50, 2048), (200, 150), (200, 1000)):
        explainer = build(n_segments=n_segments)
        with mock.patch.object(rounds, "attribute_samples", timed_fit):
            total = seconds(functools.partial(explainer.explain, photo, budget=budget, progress=False), setting.device)
        times = {"s": total, "fit s": fit_times[-1], "share": fit_times[-1] / total}
        rows.append({"regions": n_segments, "budget": budget} | times)
    yield Table("The fit's share of a float32 ResNet-50 explanation", rows)
