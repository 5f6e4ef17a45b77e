"""Error against calls, the coverage of the error bars, and time to equal error, on the held-out games."""

import contextlib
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
from benchmarks.accuracy.suite import METHODS, OUTPUTS, SUITE, Subject
from benchmarks.accuracy.trials import SEEDS, Trial, start_shapiq
from benchmarks.harness import OUT, Setting, Table, geometric_mean, seconds
from gpuxai.core.masker import default_batch_size

HELD_OUT = [subject for subject in SUITE if not subject.tuning]
BUDGETS = (256, 1000)
LADDER = (128, 180, 256, 360, 500, 700, 1000)  # our samples are nested, so the steps between cost no calls
PEER_OF = {"shap": "shap KernelExplainer", "lime": "lime"}
OURS, PLAIN = "gpuxai", "gpuxai, plain regression"
TOLERANCE = {"shap": 0.35, "lime": 0.25}


def _mean_error(trial: Trial, method: str, estimates: Sequence[Any]) -> float:
    """Over seeds. Taking the truth's error off could leave nothing, so no figure goes below a quarter of it."""
    truth = trial.truth[method]
    return max(float(np.mean([truth.error(values) for values in estimates])), truth.own_error / 4)


def _our_error(trial: Trial, method: str, estimator: str, budget: int) -> float:
    return _mean_error(trial, method, [trial.gpuxai(method, estimator, s, budget=budget).values[0] for s in SEEDS])


def _peer_error(trial: Trial, method: str, budget: int) -> float:
    return _mean_error(trial, method, [trial.peer(PEER_OF[method], budget, seed) for seed in SEEDS])


def _feasible(trial: Trial, budgets: Sequence[int]) -> list[int]:
    return [budget for budget in budgets if budget >= 2 * trial.n_features + 2]


def errors_of(trial: Trial, shapiq: Any) -> dict[tuple[str, str, int], float]:
    """By method, estimator and budget."""
    errors = {}
    for budget in _feasible(trial, BUDGETS):
        for method in METHODS:
            errors[method, OURS, budget] = _our_error(trial, method, "auto", budget)
            errors[method, PLAIN, budget] = _our_error(trial, method, "regression", budget)
            errors[method, PEER_OF[method], budget] = _peer_error(trial, method, budget)
        for name in shapiq_peer.NAMES if shapiq else ():
            estimates = [trial.shapiq(shapiq, name, budget, seed) for seed in SEEDS]
            errors["shap", f"shapiq {name}", budget] = _mean_error(trial, "shap", estimates)
    return errors


def coverage_of(trial: Trial) -> Iterator[tuple[tuple[str, str, str], peers.Array]]:
    for method in METHODS:
        for estimator, name in (("auto", OURS), ("regression", PLAIN)):
            for seed in SEEDS:
                truth = trial.truth[method]
                yield (method, name, "default budget"), truth.covered(trial.gpuxai(method, estimator, seed))
                early = trial.gpuxai(method, estimator, seed, tolerance=TOLERANCE[method])
                if early.record.stop == "tolerance" and early.n_evals < early.record.budget:
                    yield (method, name, "stopped early"), truth.covered(early)


def accuracy(setting: Setting) -> Iterator[Table]:
    errors: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    covered: dict[tuple[str, str, str], list[peers.Array]] = defaultdict(list)
    games = []
    with start_shapiq(setting.shapiq_python) if setting.shapiq_python else contextlib.nullcontext() as shapiq:
        for subject in HELD_OUT:
            pool = None
            for output in OUTPUTS:
                trial = Trial(subject, output, pool)
                found, pool = errors_of(trial, shapiq), trial.pool
                for (method, name, budget), error in found.items():
                    errors[method, name][f"{output}, {budget:,}"] += [error] * trial.truth[method].usable
                for key, hits in coverage_of(trial):
                    covered[key].append(hits)
                pool.save()
                row: dict[str, Any] = {"game": subject.name, "output": output, "features": trial.n_features}
                for method in METHODS:
                    row[f"{method}: truth's"] = trial.truth[method].own_error
                    row[f"{method}: gpuxai"] = found[method, OURS, 1000]
                    row[f"{method}: peer"] = found[method, PEER_OF[method], 1000]
                    row[f"{method}: worst over plain"] = max(
                        found[method, OURS, budget] / found[method, PLAIN, budget]
                        for budget in _feasible(trial, BUDGETS)
                    )
                games.append(row)

    rows = [
        {"method": method, "estimator": name} | {column: geometric_mean(values) for column, values in columns.items()}
        for (method, name), columns in sorted(errors.items(), key=lambda item: item[0][0] != "shap")
    ]
    yield Table("Relative squared error by output and calls, geometric mean over the held-out games", rows)
    yield Table("Relative squared error at 1,000 calls, by game", games)
    rows = [
        dict(zip(("method", "estimator", "run"), key, strict=True))
        | {
            "runs": len(runs),
            "all": float(np.concatenate(runs).mean()),
            "top five": float(np.mean([r[:5] for r in runs])),
        }
        for key, runs in sorted(covered.items())
    ]
    yield Table("How often the 95% intervals cover the truth", rows)


def calls_to_reach(error: float, curve: dict[int, float]) -> int:
    """Where errors by budget fall to `error`, by straight lines in logarithms; never before its start."""
    budgets = sorted(curve)
    falling = np.maximum.accumulate([curve[budget] for budget in reversed(budgets)])
    if error < falling[0]:  # past the last point, error falls as one over the calls
        return math.ceil(budgets[-1] * float(falling[0]) / error)
    return math.ceil(math.exp(np.interp(np.log(error), np.log(falling), np.log(budgets[::-1]))))


def _real_runs(subject: Subject, trial: Trial, device: torch.device) -> tuple[Any, Any]:
    """gpuxai and a peer on the real model, as functions of the method and budget."""
    network, masker = subject.network.to(device), trial.masker
    image, fill = masker.planes.to(device), masker.fill.to(device)
    explainer = gpuxai.ImageExplainer(network, fill=masker.fill, output="softmax")

    def ours(method: str, budget: int) -> None:
        explainer.explain(image, method, budget=budget, segments=masker.segments, progress=False)

    def peer(method: str, budget: int) -> None:
        probabilities: subjects.Network = lambda batch: network(batch).softmax(1)  # noqa: E731
        batch_size = default_batch_size(image.shape, device)
        peers.PEERS[PEER_OF[method]](
            peers.Task(probabilities, image, fill, masker.segments, trial.target, budget, batch_size)
        )

    return ours, peer


def race(setting: Setting) -> Iterator[Table]:
    """Wall time to the error that the peer has after 1,000 calls, on the probability games."""
    device = setting.device
    rows: list[dict[str, Any]] = []
    curves: dict[tuple[str, str], list[dict[int, tuple[float, float]]]] = defaultdict(list)
    for subject in HELD_OUT:
        trial = Trial(subject, "probability")
        ladder = {m: {b: _our_error(trial, m, "auto", b) for b in _feasible(trial, LADDER)} for m in METHODS}
        theirs = {m: {b: _peer_error(trial, m, b) for b in _feasible(trial, BUDGETS)} for m in METHODS}
        trial.pool.save()
        ours, peer = _real_runs(subject, trial, device)
        row: dict[str, Any] = {"game": subject.name}
        for method in (method for method in METHODS if trial.truth[method].usable):
            calls = calls_to_reach(theirs[method][1000], ladder[method])
            if not rows:
                ours(method, calls), peer(method, 256)  # imports, and the choice of kernels
            time = seconds(functools.partial(ours, method, calls), device)
            peer_time = seconds(functools.partial(peer, method, 1000), device)
            row |= {f"{method}: calls": calls, f"{method}: s": time, f"{method}: peer s": peer_time}
            row[f"{method}: speed-up"] = peer_time / time
            if 256 in theirs[method]:  # the figure's times are those measured here, scaled by the calls
                curves[method, OURS].append({b: (e, time * b / calls) for b, e in ladder[method].items() if b >= 256})
                curves[method, PEER_OF[method]].append(
                    {b: (e, peer_time * b / 1000) for b, e in theirs[method].items()}
                )
        rows.append(row)
        subject.network.cpu()
    columns = [f"{method}: speed-up" for method in METHODS]
    means = {column: geometric_mean(row[column] for row in rows if column in row) for column in columns}
    draw_curves(curves, OUT / "accuracy.png")
    yield Table("Time to the error that the peer has after 1,000 calls", [*rows, {"game": "geometric mean"} | means])
