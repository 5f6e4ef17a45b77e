"""Playing the games of a group of inputs: probing, choosing the arithmetic, and evaluating masks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gpuxai.engine import probe
from gpuxai.engine.batches import Batcher, Job, Runner, default_batch_size
from gpuxai.engine.folding import FoldFinder
from gpuxai.engine.model import Model, Tuning, Variant
from gpuxai.engine.outputs import Readout, Target, column_names, resolve_targets
from gpuxai.engine.probe import ProbedGame
from gpuxai.game import Masker


@dataclass(frozen=True)
class Entry:
    """One input to explain."""

    masker: Masker
    target: Target
    budget: int


def _unchanged(scores: Tensor) -> Tensor:
    return scores


class Session:
    """One group of inputs of one kind, on the model as it is now. Use it inside `Model.evaluating`."""

    def __init__(self, model: Model, masker: Masker, advance: Callable[[int], Any] = lambda rows: None) -> None:
        self._model = model
        self._device = model.device(masker.device)
        self._batcher = Batcher(model.batch_size or default_batch_size(masker.shape, self._device), advance)
        self._given = model.variant(self._device)
        self._folds: dict[nn.Conv2d, nn.Module] = {}

    def accepts(self, masker: Masker) -> bool:
        """Whether the model runs on this masker's rows. It costs one call."""
        try:
            self._scores([masker], [torch.ones((1, masker.n_features), dtype=torch.bool)])
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
            return False
        return True

    def _scores(self, maskers: Sequence[Masker], masks: Sequence[Tensor]) -> list[Tensor]:
        jobs = [Job(masker, rows, _unchanged) for masker, rows in zip(maskers, masks, strict=True)]
        return self._batcher.run(self._given.runner(), jobs)

    def open(self, entries: Sequence[Entry], class_names: Sequence[str] | None) -> list[ProbedGame]:
        """Probe the inputs of a model, and settle their targets."""
        maskers = [entry.masker for entry in entries]
        masks = [probe.probe_masks(entry.masker.n_features, entry.budget) for entry in entries]
        module = self._model.function
        finder = FoldFinder(module) if isinstance(module, nn.Module) and self._given.function is module else None
        try:
            with finder or nullcontext():
                probed = self._scores(maskers, [torch.cat([rows, rows[:1]]) for rows in masks])
        except RuntimeError as error:
            error.add_note(
                f"gpuxai gave the model a batch of inputs of shape {list(maskers[0].shape)} on {self._device}."
            )
            raise
        self._folds = finder.folds() if finder else {}
        repeats = [scores[-1:] for scores in probed]
        if self._model.module is None:  # batch norm in training shows only in other company
            again = self._scores(maskers, [rows[[0, 0]] for rows in masks])
            repeats = [torch.cat(pair) for pair in zip(repeats, again, strict=True)]

        names = column_names(class_names, probed[0].shape[1])
        output = "raw" if callable(self._model.output) else self._model.output
        games = []
        for entry, rows, scores, repeated in zip(entries, masks, probed, repeats, strict=True):
            on_host = scores[:-1].cpu()
            probe.check_repeats(on_host, list(repeated.cpu()), self._device.type == "cuda")
            targets = resolve_targets(entry.target, on_host[0].double(), names)
            readout = Readout.choose(output, torch.tensor(targets, device=self._device), on_host)
            games.append(
                ProbedGame(
                    masker=entry.masker,
                    readout=readout,
                    targets=targets,
                    target_names=[names[target] for target in targets],
                    probe_masks=rows,
                    probe_outputs=_finite(readout(scores[:-1]), readout),
                    dtype=scores.dtype,
                    exact=entry.budget >= 1 << entry.masker.n_features,
                    tunable=entry.budget >= probe.LEAST_TUNED_BUDGET or self._model.precision not in ("auto", "full"),
                    n_evals=len(rows) + len(repeated),
                )
            )
        return games

    def open_plain(self, masker: Masker) -> ProbedGame:
        """The game of a function of masks: every output is a target, and nothing is tuned."""
        masks = probe.probe_masks(masker.n_features, 2)
        (scores,) = self._scores([masker], [masks])
        targets = list(range(scores.shape[1]))
        readout = Readout("raw", torch.tensor(targets, device=self._device), from_probabilities=False)
        return ProbedGame(
            masker=masker,
            readout=readout,
            targets=targets,
            target_names=["output"] if len(targets) == 1 else [f"output {target}" for target in targets],
            probe_masks=masks,
            probe_outputs=_finite(readout(scores), readout),
            dtype=scores.dtype,
            exact=True,
            tunable=False,
            n_evals=2,
        )

    def tables(self, games: Sequence[ProbedGame], tolerance: float | None) -> Iterator["Table"]:
        """Seat each game at the fastest variant of the model that its own probe allows.

        Finish with one table before asking for the next: their variants share one copy of the weights.
        """
        as_given = [game for game in games if not game.tunable]
        for exact in (False, True):
            waiting = [game for game in games if game.tunable and game.exact == exact]
            forced = self._model.precision not in ("auto", "full") and not exact
            for tuning in self._model.tunings(self._device, games[0].masker.shape, exact) if waiting else ():
                variant, errors = self._try(tuning, waiting)
                coarse = tuning.half is not None or (self._model.dtype or torch.float32).itemsize == 2
                limit = probe.SHARE_FOR_16_BITS if coarse and not exact else probe.SHARE_FOR_ROUNDING
                limit = 1e300 if forced else min(limit, (tolerance or 1) / 2)
                seated = [game for game, error in zip(waiting, errors, strict=True) if error <= limit]
                for game, error in zip(waiting, errors, strict=True):
                    if error <= limit:
                        game.precision = str(tuning.half).removeprefix("torch.") if tuning.half else "full"
                        game.precision_error = error if coarse and not exact else 0.0
                waiting = [game for game, error in zip(waiting, errors, strict=True) if error > limit]
                if variant is not None and seated:
                    yield self._table(seated, variant)
                del variant
                if not waiting:
                    break
            if forced and waiting:
                raise ValueError(
                    f"The model fails, or its outputs overflow, in {self._model.precision}. "
                    "Use precision='auto' or 'full'."
                )
            as_given += waiting
        if as_given:
            yield self._table(as_given, self._given)

    def _try(self, tuning: Tuning, games: Sequence[ProbedGame]) -> tuple[Variant | None, list[float]]:
        for game in games:
            game.n_evals += len(game.probe_masks)
        try:
            variant = self._model.variant(self._device, tuning, self._folds)
            outputs = self._batcher.run(variant.runner(), [Job(g.masker, g.probe_masks, g.readout) for g in games])
        except Exception:  # it ran as given a moment ago, so whatever failed is this tuning's fault
            return None, [torch.inf] * len(games)
        errors = [probe.error_share(fast, game.probe_outputs) for fast, game in zip(outputs, games, strict=True)]
        return variant, torch.stack(errors).tolist()

    def _table(self, games: Sequence[ProbedGame], variant: Variant) -> "Table":
        second_opinion = None if variant is self._given else self._given.runner()
        return Table(games, self._batcher, variant.runner(self._model.compile), second_opinion)


@dataclass(frozen=True)
class Table:
    """Games that share a variant of the model. This is the `Player` that methods are handed."""

    games: Sequence[ProbedGame]
    batcher: Batcher
    runner: Runner
    second_opinion: Runner | None

    def play(self, masks: dict[int, Tensor]) -> dict[int, Tensor]:
        outputs = self._run(self.runner, masks)
        sound = torch.stack([rows.isfinite().all() for rows in outputs.values()]).tolist()
        for index in (index for index, is_sound in zip(outputs, sound, strict=True) if not is_sound):
            if self.second_opinion is not None:  # 16 bits may overflow on masks that the probe did not meet
                broken = ~outputs[index].isfinite().all(1)
                again = self._run(self.second_opinion, {index: masks[index][broken.cpu()]})
                outputs[index][broken] = again[index]
            _finite(outputs[index], self.games[index].readout)
        return outputs

    def _run(self, runner: Runner, masks: dict[int, Tensor]) -> dict[int, Tensor]:
        jobs = {i: Job(self.games[i].masker, rows, self.games[i].readout) for i, rows in masks.items() if len(rows)}
        outputs = dict(zip(jobs, self.batcher.run(runner, list(jobs.values())), strict=True))
        for index, rows in masks.items():
            self.games[index].n_evals += len(rows)
        return {index: outputs.get(index, self.games[index].ends[:0]) for index in masks}


def _finite(outputs: Tensor, readout: Readout) -> Tensor:
    if outputs.isfinite().all():
        return outputs
    broken = f"{int((~outputs.isfinite()).any(1).sum())} of {len(outputs)} masks"
    if readout.from_probabilities:
        raise ValueError(
            f"The model's first outputs looked like probabilities, but on {broken} they were NaN or outside 0 to 1. "
            "If they are logits, pass output='softmax', or output= a function that converts them."
        )
    raise ValueError(
        f"The model returned NaN or infinity on {broken}. Check that it copes with partly and wholly hidden inputs, "
        "or hide them in another way."
    )
