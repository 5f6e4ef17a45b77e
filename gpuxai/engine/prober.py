"""Running the probe, and making sense of what the model answers."""

import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpuxai.core.evaluator import Game
from gpuxai.core.explanation import Predicted
from gpuxai.core.masker import DeviceMasker
from gpuxai.core.method import Needs
from gpuxai.core.model import ModelAdapter, UnreadableScoresError
from gpuxai.engine import consistency, cost
from gpuxai.engine.batches import Batcher, Job
from gpuxai.engine.decision import find_decision
from gpuxai.engine.fill_choice import better_fill
from gpuxai.engine.folding import FoldFinder, Folds
from gpuxai.engine.options import EngineOptions
from gpuxai.engine.probe import MINIMAL_BUDGET, Probe, Query, probe_masks, without_empty_mask
from gpuxai.engine.readout import Readout, find_mirror
from gpuxai.engine.replica import can_replicate
from gpuxai.engine.targets import column_names, resolve_targets
from gpuxai.engine.variants import Variant

_REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, AssertionError)  # how a model rejects a form of input


class Observed(NamedTuple):
    """What watching the probe's forward passes showed of the model."""

    folds: Folds  # the batch norms that a tuned copy may fold into their convolutions
    is_cheap: bool = False  # as in `Game.cheap`
    is_too_light_to_tune: bool = False
    is_non_torch: bool = False  # it runs in another library, such as NumPy
    ends_in_linear_layer: bool = False


class Prober:
    """Probes inputs of one kind together, so that they share batches."""

    def __init__(self, model: ModelAdapter, options: EngineOptions, batcher: Batcher, as_given: Variant) -> None:
        self._model = model
        self._options = options
        self._batcher = batcher
        self._as_given = as_given
        self._runner = as_given.runner()
        self._device = as_given.format.device

    def probe(
        self, queries: Sequence[Query], needs: Needs, class_names: Sequence[str] | None
    ) -> tuple[list[Probe], Observed]:
        maskers, n_tried = self.accepted_forms([query.masker for query in queries])
        queries = [replace(query, masker=masker) for query, masker in zip(queries, maskers, strict=True)]

        if self._options.skip_model_checks:
            masks = [probe_masks(masker.features.count, MINIMAL_BUDGET) for masker in maskers]
            scores = self._batcher.scores(self._runner, maskers, masks)
            repeats = [rows[:0] for rows in scores]
            observed = Observed(folds={})
        else:
            masks = [probe_masks(query.masker.features.count, query.budget) for query in queries]
            scores, repeats, observed = self._run_with_repeats(maskers, masks)

        names = column_names(class_names, scores[0].shape[1], self._options.unnamed_column)
        probes = []
        for query, query_masks, query_scores, query_repeats in zip(queries, masks, scores, repeats, strict=True):
            probes.append(self._read(query, query_masks, query_scores, query_repeats, names, needs, observed))

        for index, probe in enumerate(probes):
            masker, n_calls = better_fill(probe, self._batcher, self._runner)
            if masker is not None:
                (new_scores,) = self._batcher.scores(self._runner, [masker], [probe.masks])
                query = replace(queries[index], masker=masker)
                n_calls += probe.n_evals
                probe = self._read(query, probe.masks, new_scores, new_scores[:0], names, needs, observed)
            probes[index] = replace(probe, n_evals=probe.n_evals + n_calls)

        if self._options.check_batch_independence:
            n_tried += consistency.check_batch_independence(self._batcher, self._runner, maskers[0], scores[0])
        probes[0] = replace(probes[0], n_evals=probes[0].n_evals + n_tried)
        return self._with_mean_bases(probes), observed

    def accepted_forms(self, maskers: Sequence[DeviceMasker]) -> tuple[list[DeviceMasker], int]:
        """The maskers in the first of their forms that the model runs on, and the calls that it took to find that.

        The last form is taken untried, so that if it fails too the user sees the model's own error.
        """
        if not self._options.try_forms:
            return list(maskers), 0
        forms = [masker.forms(self._model) for masker in maskers]
        whole_input = probe_masks(maskers[0].features.count, MINIMAL_BUDGET)[:1]
        last = len(forms[0]) - 1
        for index in range(last):
            with suppress(*_REFUSALS):
                self._batcher.scores(self._runner, [forms[0][index]], [whole_input])
                return [masker_forms[index] for masker_forms in forms], index + 1
        return [masker_forms[last] for masker_forms in forms], last

    def _run_with_repeats(
        self, maskers: Sequence[DeviceMasker], masks: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor], Observed]:
        """Each input's scores on its masks, its scores when the whole input is asked for again, and what was seen."""
        with_repeat = [torch.cat([rows, rows[:1]]) for rows in masks]
        all_scores, observed = self._run_watched(maskers, with_repeat)
        scores = [rows[:-1] for rows in all_scores]
        repeats = [rows[-1:] for rows in all_scores]
        if not self._model.is_in_eval_mode:
            # A batch norm in training mode gives equal rows of one batch equal scores, so ask in another batch too.
            again = self._batcher.scores(self._runner, maskers, [rows[[0, 0]] for rows in masks])
            repeats = [torch.cat(pair) for pair in zip(repeats, again, strict=True)]
        return scores, repeats, observed

    def _run_watched(self, maskers: Sequence[DeviceMasker], masks: Sequence[Tensor]) -> tuple[list[Tensor], Observed]:
        """The scores, with the torch operations that made them watched for batch norms and counted."""
        finder = self._fold_finder()
        try:
            with finder or nullcontext(), cost.counting() as work:
                scores = self._batcher.scores(self._runner, maskers, masks)
        except UnreadableScoresError:  # the model ran, and this error says what to do
            raise
        except (RuntimeError, TypeError) as error:
            error.add_note(maskers[0].batch_note(self._device))
            raise

        masker = maskers[0]
        n_rows = sum(len(rows) for rows in masks)
        on_cpu = self._device.type == "cpu"
        cheap_limit = self._options.cheap_multiply_adds or cost.cheap_limit(masker.shape)
        is_rendering_bound = on_cpu and work.is_under(cost.RENDERING_BOUND * math.prod(masker.shape), n_rows)
        # An image model that shows no work is more likely to be a scripted or exported network than NumPy code.
        shows_no_torch = self._model.module is None and work.multiply_adds == 0
        return scores, Observed(
            folds=finder.folds() if finder else {},
            is_cheap=work.is_under(cheap_limit, n_rows),
            is_too_light_to_tune=is_rendering_bound or work.multiply_adds < masker.least_work_to_tune * n_rows,
            is_non_torch=on_cpu and shows_no_torch and masker.features.cheap,
            ends_in_linear_layer=work.last_layer_gave(scores[-1]),
        )

    def _fold_finder(self) -> FoldFinder | None:
        """None unless a tuned copy could be made of the very module that is about to run, with something to fold."""
        module = self._as_given.function
        if module is not self._model.function or not isinstance(module, nn.Module) or not can_replicate(module):
            return None
        finder = FoldFinder(module)
        return finder if finder.has_candidates else None

    def _read(
        self,
        query: Query,
        masks: Tensor,
        scores: Tensor,
        repeats: Tensor,
        names: Sequence[str],
        needs: Needs,
        observed: Observed,
    ) -> Probe:
        """Make sense of one input's scores: what they mean, which are its targets, and what its outputs are."""
        host_scores = scores.cpu()
        consistency.check_repeats(host_scores, repeats.cpu(), self._device)
        whole_scores = host_scores[0].double()
        targets = resolve_targets(query.target, whole_scores, names, self._model.labels)
        target_names = tuple(names[target] for target in targets)

        output = self._model.output
        units = self._model.units
        if callable(output):  # the adapter has applied the user's function to the scores already
            output = "raw"
        elif needs.raw_scores:
            output = units = "raw"
        kind = self._model.score_kind(host_scores, output, observed.ends_in_linear_layer)
        readout = Readout(output, kind, torch.tensor(targets, device=scores.device))
        outputs = readout.check_finite(readout(scores))

        best = int(whole_scores.argmax())
        predicted = Predicted(best, names[best], float(readout.for_columns([best])(host_scores[:1])))
        decision = None
        if needs.decision:
            decision = find_decision(readout, targets, names, predicted, outputs[0], needs.margin)

        features = query.masker.features
        game = Game(
            features=features,
            targets=targets,
            ends=outputs[:2],
            spread=without_empty_mask(outputs).std(0),
            cheap=features.cheap or observed.is_cheap,
            decision=decision.description if decision else "",
        )
        return Probe(
            masker=query.masker,
            budget=query.budget,
            game=game,
            masks=masks,
            scores=scores,
            outputs=outputs,
            constant_targets=_constant_targets(scores, outputs),
            n_evals=len(masks) + len(repeats),
            readout=readout,
            units=units,
            decision=decision,
            target_names=target_names,
            predicted=predicted,
            mirror=find_mirror(readout, host_scores, names),
            is_too_light_to_tune=observed.is_too_light_to_tune,
        )

    def _with_mean_bases(self, probes: list[Probe]) -> list[Probe]:
        """The probe showed only the first background, but a game's output with none kept is the mean over all."""
        indices = [index for index, probe in enumerate(probes) if probe.game.features.backgrounds.count > 1]
        jobs = [Job(probes[i].masker, probes[i].masks[1:2], {"values": probes[i].readout}) for i in indices]
        for index, outputs in zip(indices, self._batcher.run(self._runner, jobs), strict=True):
            probe = probes[index]
            base = probe.readout.check_finite(outputs["values"])
            game = replace(probe.game, ends=torch.cat([probe.outputs[:1], base]))
            probes[index] = replace(probe, game=game, n_evals=probe.n_evals + game.features.backgrounds.count)
        return probes


def _constant_targets(scores: Tensor, outputs: Tensor) -> Tensor | None:
    is_constant = (outputs == outputs[0]).all(0)
    return is_constant if scores.is_floating_point() and is_constant.any() else None
