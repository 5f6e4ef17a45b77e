"""Evaluating masks for a method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.engine.batches import Batcher, Job, Runner
from gpuxai.engine.outputs import Readout
from gpuxai.engine.probe import ProbedGame


@dataclass(frozen=True)
class Table:
    """Games that share a variant of the model. This is the `Player` that methods are handed."""

    games: Sequence[ProbedGame]
    batcher: Batcher
    runner: Runner
    second_opinion: Runner | None  # the model as given, where `runner` is not

    def play(
        self, masks: dict[int, Tensor], logits: bool = False, backgrounds: Mapping[int, Tensor] | None = None
    ) -> dict[int, Tensor]:
        backgrounds = backgrounds or {}
        outputs = self._run(self.runner, masks, logits, backgrounds)
        sound = torch.stack([rows.isfinite().all() for rows in outputs.values()]).tolist()
        for index in (index for index, is_sound in zip(outputs, sound, strict=True) if not is_sound):
            if self.second_opinion is not None:  # 16 bits may overflow on masks that the probe did not meet
                broken = ~outputs[index].isfinite().all(1).cpu()
                theirs = {index: backgrounds[index][broken]} if index in backgrounds else {}
                again = self._run(self.second_opinion, {index: masks[index][broken]}, logits, theirs)
                outputs[index][broken] = again[index]
            check_finite(outputs[index], self.games[index].readout)
        for index, rows in outputs.items():
            _level(rows, self.games[index])
        return outputs

    def _run(
        self, runner: Runner, masks: dict[int, Tensor], logits: bool, backgrounds: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        jobs = {
            i: Job(self.games[i].masker, rows, self.games[i].reader(logits), backgrounds=backgrounds.get(i))
            for i, rows in masks.items()
        }
        busy = {index: job for index, job in jobs.items() if len(job.masks)}
        outputs = dict(zip(busy, self.batcher.run(runner, list(busy.values())), strict=True))
        for index, job in jobs.items():
            self.games[index].n_evals += len(job.masks) * (1 if index in backgrounds else job.masker.n_backgrounds)
            if index not in outputs:
                outputs[index] = job.reduce(self.games[index].probe_scores[:0])
        return outputs


def _level(outputs: Tensor, game: ProbedGame) -> None:
    """Keep a constant game constant. Batches of another size round differently, and that is no effect of a mask."""
    if game.may_be_constant:
        whole, own = game.ends[0], outputs[:, : game.ends.shape[1]]
        rounding = min(64 * torch.finfo(game.probe_scores.dtype).eps, 1e-5) * whole.abs()
        constant = (game.probe_outputs == whole).all(0) & ((own - whole).abs() <= rounding).all(0)
        own.copy_(torch.where(constant, whole, own))


def check_finite(outputs: Tensor, readout: Readout) -> Tensor:
    if outputs.isfinite().all():
        return outputs
    broken = f"{int((~outputs.isfinite()).any(1).sum())} of {len(outputs)} masks"
    if readout.from_probabilities:
        raise ValueError(
            f"The model's first outputs looked like probabilities, but on {broken} they were NaN or outside 0 to 1. "
            "If they are logits, pass output='softmax', or output= a function that converts them."
        )
    raise ValueError(
        f"The model returned NaN or infinity on {broken}. Check that it copes with this input, and with it partly "
        "and wholly hidden, or hide it in another way."
    )
