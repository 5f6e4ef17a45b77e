"""Playing the games of a group of inputs: probing, choosing the arithmetic, and evaluating masks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from gpuxai.core.game import Exposed, Masker, Rows
from gpuxai.engine import probe
from gpuxai.engine.batches import Batcher, Job, Runner
from gpuxai.engine.cost import CHEAP, IDLE, counting
from gpuxai.engine.decisions import decide
from gpuxai.engine.devices import threads
from gpuxai.engine.folding import FoldFinder
from gpuxai.engine.model import Model, Tuning
from gpuxai.engine.outputs import Readout, Target, column_names, resolve_targets
from gpuxai.engine.probe import ProbedGame
from gpuxai.engine.replica import can_replicate
from gpuxai.engine.table import Table, check_finite
from gpuxai.engine.variant import Variant


@dataclass(frozen=True)
class Entry:
    """One input to explain."""

    masker: Masker
    target: Target
    budget: int


def _unchanged(scores: Tensor) -> Tensor:
    return scores


class Engine:
    """One group of inputs of one kind, on the model as it is now. Use it inside `Model.evaluating`."""

    def __init__(self, model: Model, masker: Masker, advance: Callable[[float], Any] = lambda rows: None) -> None:
        self._model = model
        self._device = model.device(masker.device)
        self._batcher = Batcher(model.batch_size or masker.batch_size(self._device), advance)
        self._given = model.variant(self._device)
        self._folds: dict[nn.Conv2d, nn.Module] = {}
        self._foreign = False  # the model runs in another library, such as NumPy

    @contextmanager
    def working(self, n_features: int) -> Iterator[None]:
        """For the work between a foreign model's calls.

        That library's threads spin on after each call, and PyTorch's then take several times as long as one would.
        """
        alone = self._foreign and n_features <= 256
        self._batcher.model_threads = torch.get_num_threads() if alone else None
        with threads(1 if alone else None):
            yield

    def first_accepted(self, forms: Sequence[Masker]) -> int:
        """The place of the first form whose rows the model runs on, at a call each. The last is taken untried."""
        for place, masker in enumerate(forms[:-1]):
            with suppress(RuntimeError, ValueError, TypeError, IndexError, AssertionError):
                self._scores([masker], [torch.ones((1, masker.n_features), dtype=torch.bool)])
                return place
        return len(forms) - 1

    def _scores(self, maskers: Sequence[Masker], masks: Sequence[Tensor]) -> list[Tensor]:
        jobs = [Job(masker, rows, _unchanged, averaged=False) for masker, rows in zip(maskers, masks, strict=True)]
        return self._batcher.run(self._given.runner(), jobs)

    def open(self, entries: Sequence[Entry], class_names: Sequence[str] | None, raw: bool = False) -> list[ProbedGame]:
        """Probe the inputs of a model, and settle their targets. `raw` leaves out the softmax or other link."""
        maskers = [entry.masker for entry in entries]
        masks = [probe.probe_masks(entry.masker.n_features, entry.budget) for entry in entries]
        module = self._model.function
        foldable = self._given.function is module and isinstance(module, nn.Module) and can_replicate(module)
        finder = FoldFinder(cast(nn.Module, module)) if foldable else None
        try:
            with finder or nullcontext(), counting() as work:
                probed = self._scores(maskers, [torch.cat([rows, rows[:1]]) for rows in masks])
        except RuntimeError as error:
            remedy = ", and preprocess= if it wants another size, scaling or number of channels"
            error.add_note(
                f"gpuxai gave the model inputs of shape {list(maskers[0].shape)} on {self._device}. Set device= if the "
                f"model is elsewhere{remedy if len(maskers[0].shape) > 1 else ''}."
            )
            raise
        self._folds = finder.folds() if finder else {}
        gives_logits = self._model.gives_logits or work.gave(probed[-1])
        shape = maskers[0].shape  # of an image, each element of which takes as long to render as six multiply-adds
        cheap = len(shape) > 1 and work.is_slight(sum(map(len, probed)), CHEAP - 6 * math.prod(shape))
        # Where the model does less than rendering does, a CPU gains nothing by another layout or type.
        idle = self._device.type == "cpu" and work.is_slight(sum(map(len, probed)), IDLE * math.prod(shape))
        self._foreign = (
            not work.total and maskers[0].cheap and self._model.module is None and self._device.type == "cpu"
        )
        repeats = [scores[-1:] for scores in probed]
        # Where the model's mode is unknown, ask again in other company, which shows up a batch norm in training.
        if getattr(self._model.module, "training", True):
            again = self._scores(maskers, [rows[[0, 0]] for rows in masks])
            repeats = [torch.cat(pair) for pair in zip(repeats, again, strict=True)]

        names = column_names(class_names, probed[0].shape[1])
        output = "raw" if raw or callable(self._model.output) else self._model.output
        games = []
        for entry, rows, scores, repeated in zip(entries, masks, probed, repeats, strict=True):
            on_host = scores[:-1].cpu()
            probe.check_repeats(on_host, list(repeated.cpu()), self._device.type == "cuda")
            targets = resolve_targets(entry.target, on_host[0].double(), names)
            game = _game(entry.masker, rows, scores[:-1], on_host, output, targets, names, gives_logits)
            game.n_evals += len(repeated)
            game.cheap = cheap or entry.masker.cheap
            game.exact = entry.budget >= 1 << entry.masker.n_features
            worth_it = entry.budget >= probe.LEAST_TUNED_BUDGET and not idle
            game.tunable = worth_it or self._model.precision not in ("auto", "full")
            games.append(game)
        averaged = [game for game in games if game.masker.n_backgrounds > 1]
        bases = self._batcher.run(
            self._given.runner(), [Job(g.masker, g.probe_masks[1:2], g.readout) for g in averaged]
        )
        for game, base in zip(averaged, bases, strict=True):
            game.ends = torch.cat([game.ends[:1], check_finite(base, game.readout)])
            game.n_evals += game.masker.n_backgrounds
        return games

    def scores(self, masker: Masker, masks: Sequence[Tensor], backgrounds: Sequence[Tensor]) -> list[Tensor]:
        """All of the model's scores, as it gives them, for sets of masks with a background each."""
        jobs = [Job(masker, rows, _unchanged, backgrounds=own) for rows, own in zip(masks, backgrounds, strict=True)]
        return self._batcher.run(self._given.runner(), jobs)

    def open_plain(self, masker: Masker) -> ProbedGame:
        """The game of a function of masks: every output is a target, and nothing is tuned."""
        masks = probe.probe_masks(masker.n_features, 2)
        (scores,) = self._scores([masker], [masks])
        targets = list(range(scores.shape[1]))
        names = ["output"] if len(targets) == 1 else [f"output {target}" for target in targets]
        return _game(masker, masks, scores, scores.cpu(), "raw", targets, names)

    def differentiate(self, game: ProbedGame, channel_axis: int | None, work: Callable[[Exposed], Tensor]) -> Tensor:
        """Hand the model, as given and with gradients, to `work`; again with half the batch if memory runs out."""
        forward, render = self._given.runner().forward, game.masker.renderer(self._given.format)
        masks = game.probe_masks[[0] + [1] * game.masker.n_backgrounds]
        backgrounds = (torch.arange(len(masks), device=self._device) - 1).clamp_min(0)
        images = render(Rows(masks.to(self._device), masks, backgrounds))
        if not images.is_floating_point():
            raise TypeError("Gradients need a floating-point input. Give a float image, or use 'shap'.")

        def scores(batch: Tensor) -> Tensor:
            game.n_evals += len(batch)
            result = forward(batch.clone())  # the model may write to its input
            if batch.requires_grad and not result.requires_grad:
                raise ValueError(
                    "The model's scores carry no gradients. Remove any no_grad or NumPy from it, or use 'shap'."
                )
            return result

        function = self._given.function
        while True:
            exposed = Exposed(
                module=function if isinstance(function, nn.Module) else self._model.module,
                scores=scores,
                outputs=game.readout,
                reduces=callable(self._model.output) or not isinstance(function, nn.Module),
                targets=game.targets,
                image=images[:1],
                baselines=images[1:],
                channel_axis=channel_axis,
                batch_size=max(1, self._batcher.size // 2),  # a backward pass keeps every activation
            )
            try:
                with torch.enable_grad():
                    return work(exposed).detach()
            except (RuntimeError, MemoryError) as error:
                self._batcher.halve(self._batcher.size, error)

    def decision(self, game: ProbedGame, margin: float | None) -> tuple[Readout, str]:
        return decide(game, margin, self._model.estimator)

    def tables(self, games: Sequence[ProbedGame], tolerance: float | None, with_base: bool) -> Iterator[Table]:
        """Seat each game at the fastest variant of the model that its own probe allows.

        Finish with one table before asking for the next: their variants share one copy of the weights.
        """
        as_given = [game for game in games if not game.tunable]
        for exact in (False, True):
            waiting = [game for game in games if game.tunable and game.exact == exact]
            forced = self._model.precision not in ("auto", "full") and not exact
            for tuning in self._model.tunings(self._device, games[0].masker.shape, exact) if waiting else ():
                variant, errors = self._try(tuning, waiting, with_base)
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

    def _try(self, tuning: Tuning, games: Sequence[ProbedGame], with_base: bool) -> tuple[Variant | None, list[float]]:
        for game in games:
            game.n_evals += len(game.probe_masks)
        try:
            variant = self._model.variant(self._device, tuning, self._folds)
            outputs = self._batcher.run(
                variant.runner(), [Job(g.masker, g.probe_masks, g.readout, averaged=False) for g in games]
            )
        except Exception:  # it ran as given a moment ago, so whatever failed is this tuning's fault
            return None, [torch.inf] * len(games)
        errors = [
            probe.error_share(fast, game.probe_outputs, with_base) for fast, game in zip(outputs, games, strict=True)
        ]
        return variant, torch.stack(errors).tolist()

    def _table(self, games: Sequence[ProbedGame], variant: Variant) -> Table:
        second_opinion = None if variant is self._given else self._given.runner()
        runner, frozen = variant.runner(self._model.compile), self._model.frozen
        if frozen is not None:
            if (key := (variant.format, variant.autocast)) not in frozen:
                frozen[key] = self._frozen(variant, games[0])
            runner = frozen[key] or runner
        return Table(games, self._batcher, runner, second_opinion)

    def _frozen(self, variant: Variant, game: ProbedGame) -> Runner | None:
        """The variant compiled with its weights as constants, if that works and passes the probe."""
        job = Job(game.masker, game.probe_masks, game.readout, averaged=False)
        try:
            (outputs,) = self._batcher.run(runner := variant.runner(compile=True, freeze=True), [job])
        except Exception:  # such as a break in the graph; the plain compilation remains
            return None
        limit = max(2 * game.precision_error, probe.SHARE_FOR_ROUNDING)
        return runner if probe.error_share(outputs, game.probe_outputs, True) <= limit else None


def _game(
    masker: Masker,
    masks: Tensor,
    scores: Tensor,
    on_host: Tensor,
    output: str,
    targets: list[int],
    names: Sequence[str],
    gives_logits: bool = False,
) -> ProbedGame:
    readout = Readout.choose(output, torch.tensor(targets, device=scores.device), on_host, gives_logits)
    best = on_host[0].double().argmax()[None]
    mirrored = False
    if len(names) == 2:
        sums = replace(readout, targets=torch.arange(2))(on_host).sum(1)
        mirrored = bool(sums.abs().max() < (1e-4 if output == "log_odds" else 1e-9) or (sums - 1).abs().max() < 1e-4)
    return ProbedGame(
        masker=masker,
        readout=readout,
        targets=targets,
        target_names=[names[target] for target in targets],
        predicted=(int(best), names[int(best)], float(replace(readout, targets=best)(on_host[:1]))),
        probe_masks=masks,
        probe_outputs=(outputs := check_finite(readout(scores), readout)),
        ends=outputs[:2],
        probe_scores=scores,
        n_evals=len(masks),
        mirrored=(names[0], names[1]) if mirrored else None,
        mirror_sum=round(float(sums[0])) if mirrored else 1,
    )
