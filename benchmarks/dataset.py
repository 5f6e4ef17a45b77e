"""Whole folders, from files to saved results."""

import functools
import itertools
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import timm
import torch
from PIL import Image

import gpuxai
from benchmarks import subjects
from benchmarks.harness import Setting, Table, race, seconds
from benchmarks.memory import in_new_process, peak_megabytes
from benchmarks.peers import PEERS
from benchmarks.speed import BARE, PLAIN, Size, bare_forward, peer_run, ready_batch
from gpuxai.io.folder import Folder

CPU = torch.device("cpu")
_PHOTOS = ("chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg", "motorcycle_left.png")


def crops(side: int) -> Iterator[Image.Image]:
    """Endless different pictures, cut from scikit-image's photos."""
    rng = np.random.default_rng(0)
    for photo in itertools.cycle([subjects.photo(name) for name in _PHOTOS]):
        size = rng.integers(min(photo.size) // 2, min(photo.size))
        left, top = (int(rng.integers(length - size + 1)) for length in photo.size)
        yield photo.resize((side, side), box=(left, top, left + int(size), top + int(size)))


def write_photos(folder: Path, count: int, side: int, source: Path | None = None) -> Path:
    """Links to the first photos in `source`, or else crops."""
    folder.mkdir()
    if source is not None:
        for place, name in enumerate(Folder(source).names()[:count]):
            (folder / f"{place:05}{Path(name).suffix}").symlink_to((source / name).resolve())
    else:
        for place, picture in enumerate(itertools.islice(crops(side), count)):
            picture.save(folder / f"{place:05}.jpg", quality=90)
    return folder


def _explainer(network: torch.nn.Module, side: int) -> gpuxai.ImageExplainer:
    return gpuxai.ImageExplainer(
        network, functools.partial(subjects.preprocess, side=side), fill="mean", output="softmax"
    )


def small_explainer(device: torch.device = CPU) -> gpuxai.ImageExplainer:
    torch.manual_seed(0)
    return _explainer(subjects.small_cnn().to(device), 32)


def dataset(setting: Setting) -> Iterator[Table]:
    """The share of the bare forward passes' speed that a run keeps. Probes count as lost time."""
    device, on_gpu = setting.device, setting.device.type == "cuda"
    name, side, count, budget = ("resnet50", 224, 50, 1000) if on_gpu else ("resnet18", 224, 50, 300)
    if setting.small:
        name, side, count, budget = "test_resnet", 32, 2, 128
    torch.manual_seed(0)
    network = timm.create_model(name).eval().to(device)
    explainer, picture = _explainer(network, side), subjects.photo("chelsea.png")
    precision = explainer.explain(picture, budget=budget).record.precision
    image = subjects.preprocess(picture, side).to(device)
    bare = functools.partial(
        bare_forward, subjects.tuned(network, image, precision), ready_batch(image, precision, True)
    )
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_photos(Path(scratch, "images"), count, 500, setting.images)
        count = len(list(folder.iterdir()))
        for estimator in ("auto", "regression") if on_gpu else ("auto",):
            work = functools.partial(
                gpuxai.run, explainer, folder, Path(scratch, estimator), gpuxai.Shap(estimator=estimator), budget=budget
            )
            around = [seconds(lambda: bare(budget), device) for _ in range(3)]
            rate = count * budget / seconds(work, device)
            around += [seconds(lambda: bare(budget), device) for _ in range(3)]
            limit = budget / statistics.median(around)
            rows.append({"estimator": estimator, "masks per second": rate, BARE: limit, "share": rate / limit})
    yield Table(f"{count} photos through {name} at {budget:,} masks, from files to saved results", rows)


def frozen(setting: Setting) -> Iterator[Table]:
    """Each further photo of a run, which leaves out the compilation, beside the peers at equal masks."""
    device, size = setting.device, Size(32, 64, 9, 1) if setting.small else Size(224, 100, 30, 1)
    torch.manual_seed(0)
    network = timm.create_model("test_resnet" if setting.small else "resnet50").eval().to(device)
    preprocess = functools.partial(subjects.preprocess, side=size.side)
    image, rows = preprocess(subjects.photo("chelsea.png")).to(device), []
    peer = min(seconds(functools.partial(peer_run, one, network, image, size), device) for one in PEERS.values())
    for compile in (False, True):
        explainer = gpuxai.ImageExplainer(
            network, preprocess, n_segments=size.n_segments, fill="mean", output="softmax", compile=compile
        )
        marks = [time.perf_counter()]
        explain_group = explainer.explain_group

        def marked(*given: Any, work: Any = explain_group, marks: list[float] = marks, **named: Any) -> Any:
            results = work(*given, **named)
            marks.append(time.perf_counter())
            return results

        with tempfile.TemporaryDirectory() as scratch, mock.patch.object(explainer, "explain_group", marked):
            folder = write_photos(Path(scratch, "images"), 10, 500)
            with mock.patch("gpuxai.explainers.grouping.is_full", lambda group, engine: len(group) == 5):
                gpuxai.run(explainer, folder, Path(scratch, "out"), budget=size.budget)
        each = (marks[2] - marks[1]) / 5
        rows.append(
            {
                "compile": compile,
                "first five": marks[1] - marks[0],
                "each further": each,
                "fastest peer": peer,
                "speed-up": peer / each,
            }
        )
    yield Table(f"Seconds in a ResNet-50 run at {size.budget} masks", rows)


def throughput(setting: Setting) -> Iterator[Table]:
    """Where overhead rules: a small CNN on 32 by 32 pictures, with 1,000 masks and plain regression."""
    device = setting.device
    size, ours, theirs = (Size(32, 64, 9, 1), 2, 1) if setting.small else (Size(32, 1000, 50, 5), 200, 10)
    network = small_explainer(device).model
    explainer = gpuxai.ImageExplainer(network, n_segments=size.n_segments, fill="mean", output="softmax")
    images = [subjects.preprocess(picture, 32) for picture in itertools.islice(crops(32), ours)]
    precision = explainer.explain(images[0], PLAIN, budget=size.budget).record.precision
    batch = ready_batch(images[0].to(device), precision, True)
    fast = subjects.tuned(network, images[0].to(device), precision)

    def loop(peer: Any) -> None:
        for image in images[:theirs]:
            peer_run(peer, network, image.to(device), size)

    contenders: dict[str, Any] = {
        "gpuxai explain_many": lambda: list(explainer.explain_many(images, PLAIN, budget=size.budget)),
        BARE: lambda: bare_forward(fast, batch, ours * size.budget),
    }
    times = race(
        contenders | {name: functools.partial(loop, peer) for name, peer in PEERS.items()}, size.rounds, device
    )
    rates = {name: (theirs if name in PEERS else ours) / spent for name, spent in times.items()}
    best = max(rates[name] for name in PEERS)
    rows = [
        {"": name, "explanations per second": rate, "over the fastest peer": rate / best}
        for name, rate in rates.items()
    ]
    yield Table("A small CNN on 32 by 32 pictures", rows)


def _measure_run(folder: Path, out: Path, budget: int) -> dict[str, float]:
    explainer = small_explainer()
    explainer.explain(next(crops(32)), PLAIN)  # imports are no part of the run
    work = functools.partial(gpuxai.run, explainer, folder, out, PLAIN, budget=budget)
    figures = {"run, s": seconds(work, CPU), "peak MB": peak_megabytes(CPU), "resume, s": seconds(work, CPU)}
    figures["open, s"] = seconds(lambda: gpuxai.open_run(out), CPU)
    figures["report, s"] = seconds(gpuxai.open_run(out).report, CPU)
    return figures | {"report, MB": (out / "report.html").stat().st_size / 1e6}


def scale(setting: Setting) -> Iterator[Table]:
    rows = []
    for count in (200, 2000, 10_000):
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_photos(Path(scratch, "images"), count, 32)
            rows.append({"items": count} | in_new_process(_measure_run, folder, Path(scratch, "out"), 200))
    yield Table("Runs of the small CNN at 200 masks, on the CPU", rows)


def _victim(folder: Path, out: Path, ready: Any) -> None:
    explainer = small_explainer()
    explainer.explain(next(crops(32)), PLAIN)
    ready.set()
    gpuxai.run(explainer, folder, out, PLAIN, workers=1)


def kills(setting: Setting) -> Iterator[Table]:
    """SIGKILL at random moments from the start of a run on, then the run to its end, against an unbroken one."""
    rng, context, finished = random.Random(0), multiprocessing.get_context("spawn"), [0]
    with tempfile.TemporaryDirectory() as scratch:
        folder, out = write_photos(Path(scratch, "images"), 2400, 32), Path(scratch, "killed")
        for _ in range(20):
            ready = context.Event()
            process = context.Process(target=_victim, args=(folder, out, ready))
            process.start()
            if not ready.wait(60):
                process.kill()
                raise RuntimeError("The run did not start.")
            time.sleep(rng.uniform(0, 1))
            process.kill()
            process.join()
            finished.append(len(gpuxai.open_run(out).summary()) if (out / "run.json").exists() else 0)
        resumed, unbroken = (
            gpuxai.run(small_explainer(), folder, to, PLAIN) for to in (out, Path(scratch, "unbroken"))
        )
        gaps = [(resumed[name].values - one.values).norm() / one.values.norm() for name, one in unbroken.items()]
    row = {
        "finished after the last kill": finished[-1],
        "kills that lost results": sum(after < before for before, after in itertools.pairwise(finished)),
        "results": len(resumed),
        "failures": len(resumed.failures),
        "greatest relative difference": f"{float(max(gaps)):.1e}",
    }
    yield Table("Twenty kills", [row])
