"""Error against calls, the coverage of the error bars, and time to equal error, on the held-out games."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

import gpuxai
from benchmarks import peers, subjects
from benchmarks.accuracy import shapiq_peer
from benchmarks.accuracy.figure import draw_curves
from benchmarks.accuracy.suite import METHODS, SUITE
from benchmarks.accuracy.trials import SEEDS, Trial, start_shapiq
from benchmarks.harness import OUT, Setting, Table, geometric_mean, seconds
from gpuxai.core.features import least_budget
from gpuxai.core.masker import default_batch_size

BUDGETS = (256, 1000)  # of the peers
LADDER = (64, 96, 128, 150, 256, 360, 500, 1000)  # our samples are nested, so the steps between cost no calls
REPORTED = (64, 128, 150, 256, 1000, None)  # None is the default budget
SHAPIQ_BUDGET = 256
PEER_OF = {"shap": "shap KernelExplainer", "lime": "lime"}
OURS, PLAIN = "gpuxai", "gpuxai, plain regression"
TOLERANCE = 0.3
PRECISIONS = ("full", "auto")


def _mean_error(trial: Trial, method: str, estimates: Sequence[Any]) -> float:
    """Over seeds. Taking the truth's error off could leave nothing, so no figure goes below a quarter of it."""
    truth = trial.truth[method]
    return max(float(np.mean([truth.error(values) for values in estimates])), truth.own_error / 4)


def _our_error(trial: Trial, method: str, estimator: str, budget: int) -> float:
    return _mean_error(trial, method, [trial.gpuxai(method, estimator, s, budget=budget).values[0] for s in SEEDS])


def _peer_error(trial: Trial, method: str, budget: int) -> float:
    return _mean_error(trial, method, [trial.peer(PEER_OF[method], budget, seed) for seed in SEEDS])


def _feasible(trial: Trial, budgets: Sequence[int], with_map: bool = False) -> list[int]:
    return [budget for budget in budgets if with_map or budget >= least_budget(trial.n_features)]


def _methods(trial: Trial) -> list[str]:
    return [method for method in METHODS if trial.truth[method].usable]


def _our_runs(trial: Trial, method: str) -> Iterator[tuple[str, list[gpuxai.Explanation]]]:
    """For each budget's heading, a run with each seed."""
    for budget in REPORTED:
        if budget is None or _feasible(trial, [budget], trial.subject.has_map):
            heading = "default" if budget is None else f"{budget:,}"
            yield heading, [trial.gpuxai(method, "auto", seed, budget=budget) for seed in SEEDS]
    runs = [trial.gpuxai(method, "auto", seed, budget=1000, tolerance=TOLERANCE) for seed in SEEDS]
    if stopped := [run for run in runs if run.record.stop == "tolerance"]:
        yield "stopped early", stopped


def accuracy(setting: Setting) -> Iterator[Table]:
    errors: dict[tuple[str, ...], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    covered: dict[str, dict[str, list[peers.Array]]] = defaultdict(lambda: defaultdict(list))
    games = []
    for subject in SUITE:
        trial = Trial(subject)
        for method in _methods(trial):
            truth = trial.truth[method]
            row: dict[str, Any] = {"game": subject.name, "method": method, "features": trial.n_features}
            row["the truth's"] = truth.own_error
            for heading, runs in _our_runs(trial, method):
                covered[method][heading] += [truth.covered(run) for run in runs]
                row[heading] = _mean_error(trial, method, [run.values[0] for run in runs])
                errors[subject.family, method, OURS][heading].append(row[heading])
            for budget in _feasible(trial, BUDGETS):
                plain = _our_error(trial, method, "regression", budget)
                errors[subject.family, method, PLAIN][f"{budget:,}"].append(plain)
                errors[subject.family, method, PEER_OF[method]][f"{budget:,}"].append(
                    _peer_error(trial, method, budget)
                )
            games.append(row)
        trial.pool.save()

    rows: list[dict[str, Any]] = [
        {"games": family, "method": method, "estimator": name}
        | {heading: geometric_mean(values) for heading, values in columns.items()}
        for (family, method, name), columns in errors.items()
    ]
    yield Table("Relative squared error by calls, geometric mean over games", rows)
    yield Table("gpuxai's relative squared error by game", games)
    rows = [
        {"method": method} | {heading: _coverage(runs) for heading, runs in by.items()}
        for method, by in covered.items()
    ]
    yield Table("How often the 95% intervals cover the truth, in percent: all values (the top five)", rows)


def _coverage(runs: Sequence[peers.Array]) -> str:
    return f"{100 * np.mean([run.mean() for run in runs]):.0f} ({100 * np.mean([run[:5] for run in runs]):.0f})"


def shapiq(setting: Setting) -> Iterator[Table]:
    """The best published estimators of Shapley values, which take the model as a black box. Each runs once a game."""
    if setting.shapiq_python is None:
        raise ValueError("This part needs --shapiq-python.")
    errors: dict[str, list[float]] = defaultdict(list)
    with start_shapiq(setting.shapiq_python) as process:
        for subject in (subject for subject in SUITE if subject.family == "50 regions"):
            trial = Trial(subject)
            errors[OURS].append(_our_error(trial, "shap", "auto", SHAPIQ_BUDGET))
            for name in shapiq_peer.NAMES:
                errors[name].append(_mean_error(trial, "shap", [trial.shapiq(process, name, SHAPIQ_BUDGET, 0)]))
            trial.pool.save()
    rows = [{"estimator": name, "error": geometric_mean(values)} for name, values in errors.items()]
    yield Table(f"Relative squared error after {SHAPIQ_BUDGET} calls, at about 50 regions", rows)


def calls_to_reach(error: float, curve: dict[int, float]) -> int:
    """Where errors by budget fall to `error`, by straight lines in logarithms; never before its start."""
    budgets = sorted(curve)
    falling = np.maximum.accumulate([curve[budget] for budget in reversed(budgets)])
    if error < falling[0]:  # past the last point, error falls as one over the calls
        return math.ceil(budgets[-1] * float(falling[0]) / error)
    return math.ceil(math.exp(np.interp(np.log(error), np.log(falling), np.log(budgets[::-1]))))


def _real_runs(trial: Trial, method: str, device: torch.device) -> tuple[Any, Any]:
    """gpuxai as a function of its precision and budget, and the peer as one of its budget, on the real model."""
    network, masker = trial.subject.network.to(device), trial.masker
    image, fill = masker.planes.to(device), masker.fill.to(device)
    explainers = {
        precision: gpuxai.ImageExplainer(network, fill=masker.fill, output="softmax", precision=precision)
        for precision in PRECISIONS
    }

    def ours(precision: str, budget: int) -> None:
        explainers[precision].explain(image, method, budget=budget, segments=masker.segments, progress=False)

    def peer(budget: int) -> None:
        probabilities: subjects.Network = lambda batch: network(batch).softmax(1)  # noqa: E731
        batch_size = default_batch_size(image.shape, device)
        peers.PEERS[PEER_OF[method]](
            peers.Task(probabilities, image, fill, masker.segments, trial.target, budget, batch_size)
        )

    return ours, peer


def race(setting: Setting) -> Iterator[Table]:
    """Wall time to the error that the peer has after 1,000 calls, on the probability games of about 50 regions."""
    device = setting.device
    rows: list[dict[str, Any]] = []
    curves: dict[tuple[str, str], list[dict[int, tuple[float, float]]]] = defaultdict(list)
    for subject in (subject for subject in SUITE if subject.family in ("50 regions", "ViT")):
        trial = Trial(subject)
        for method in _methods(trial):
            ladder = {b: _our_error(trial, method, "auto", b) for b in _feasible(trial, LADDER, subject.has_map)}
            theirs = {budget: _peer_error(trial, method, budget) for budget in BUDGETS}
            trial.pool.save()
            calls = calls_to_reach(theirs[1000], ladder)

            ours, peer = _real_runs(trial, method, device)
            peer(16)  # imports, and the choice of kernels
            peer_time = seconds(functools.partial(peer, 1000), device)
            row: dict[str, Any] = {"game": subject.name, "method": method, "calls": calls, "peer s": peer_time}
            for precision in PRECISIONS:
                ours(precision, min(ladder))
                row[f"{precision}: s"] = seconds(functools.partial(ours, precision, calls), device)
                row[f"{precision}: speed-up"] = peer_time / row[f"{precision}: s"]
            rows.append(row)
            subject.network.cpu()

            if subject.has_map:  # the figure's times are those measured here, scaled by the calls
                curves[method, OURS].append({b: (e, row["full: s"] * b / calls) for b, e in ladder.items()})
                curves[method, PEER_OF[method]].append({b: (e, peer_time * b / 1000) for b, e in theirs.items()})
    draw_curves(curves, OUT / "accuracy.png")
    yield Table("Time to the error that the peer has after 1,000 calls", rows)
