"""Running the probe, and making sense of what the model answers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gpuxai.core.evaluator import Game
from gpuxai.core.explanation import Predicted
from gpuxai.core.masker import DeviceMasker
from gpuxai.core.method import Needs
from gpuxai.core.model import ModelAdapter, ScoreKind, UnreadableScoresError, both_classes
from gpuxai.core.targets import Label, numbers_unlike_indices
from gpuxai.engine import score_kind
from gpuxai.engine.batches import Batcher, Job
from gpuxai.engine.decision import find_decision
from gpuxai.engine.fill_choice import better_fill
from gpuxai.engine.head import with_feature_map
from gpuxai.engine.options import EngineOptions
from gpuxai.engine.own_rounding import with_own_rounding
from gpuxai.engine.probe import MINIMAL_BUDGET, Probe, Query, probe_masks, without_empty_mask
from gpuxai.engine.readout import Readout, find_mirror
from gpuxai.engine.targets import column_names, resolve_targets
from gpuxai.engine.variants import Variant
from gpuxai.engine.watching import REFUSALS, Answers, Observed, run_independently


class _Answered(NamedTuple):
    """One input, and what is known of it so far."""

    query: Query
    masks: Tensor  # [P, D]
    scores: Tensor  # [P, C]
    n_evals: int
    kind: ScoreKind = ScoreKind.UNKNOWN
    predicted: int | None = None  # the column that the model chooses, if it says


class Prober:
    """Probes inputs of one kind together, so that they share batches.

    Attributes:
        as_given: the model as the rest of the evaluation must run it. Probing may give it a column for a first class.
    """

    def __init__(self, options: EngineOptions, batcher: Batcher, as_given: Variant) -> None:
        self.as_given = as_given
        self._options = options
        self._batcher = batcher

    @property
    def _model(self) -> ModelAdapter:
        return self.as_given.model

    def probe(
        self, queries: Sequence[Query], needs: Needs, class_names: Sequence[str] | None
    ) -> tuple[list[Probe], Observed]:
        inputs, observed = self._ask(queries, needs)
        n_columns = inputs[0].scores.shape[1]
        class_names = self._usable_names(class_names, n_columns)
        scores_second_class = n_columns == 1 and _has_two_classes(queries[0], class_names)

        inputs = self._with_kinds(inputs, needs, scores_second_class)
        if scores_second_class:
            inputs = self._with_both_classes(inputs)
        inputs = self._with_predictions(inputs)

        names = column_names(class_names, inputs[0].scores.shape[1], self._options.unnamed_column)
        probes = [self._read_best_fill(input, names, needs, observed) for input in inputs]
        if observed.half is not None:
            probes = with_own_rounding(probes, observed.half, self.as_given.runner(), self._batcher, needs)
        seeks_map = needs.feature_map == "always" or (needs.feature_map == "if it pays" and observed.repays_map)
        if seeks_map and observed.n_poolings:
            runner = self.as_given.runner()
            probes = [with_feature_map(probe, observed.n_poolings, runner, self._batcher) for probe in probes]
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
            with suppress(*REFUSALS):
                self._scores([forms[0][index]], [whole_input])
                return [masker_forms[index] for masker_forms in forms], index + 1
        return [masker_forms[last] for masker_forms in forms], last

    def _scores(self, maskers: Sequence[DeviceMasker], masks: Sequence[Tensor]) -> list[Tensor]:
        return self._batcher.scores(self.as_given.runner(), maskers, masks)

    def _ask(self, queries: Sequence[Query], needs: Needs) -> tuple[list[_Answered], Observed]:
        """Run each input's probe masks."""
        maskers, n_tried = self.accepted_forms([query.masker for query in queries])
        queries = [replace(query, masker=masker) for query, masker in zip(queries, maskers, strict=True)]
        # Trees score each row by itself, and the method that reads them checks that they are all of the model.
        if self._options.skip_model_checks or needs.reads == "trees":
            masks = [probe_masks(masker.features.count, MINIMAL_BUDGET) for masker in maskers]
            answers = Answers(self._scores(maskers, masks), list(map(len, masks)), Observed(folds={}))
        else:
            masks = [probe_masks(query.masker.features.count, query.budget) for query in queries]
            answers = run_independently(self.as_given, self._batcher, self._options, maskers, masks)
        answers.n_evals[0] += n_tried
        inputs = [_Answered(*fields) for fields in zip(queries, masks, answers.scores, answers.n_evals, strict=True)]
        return inputs, answers.observed

    def _usable_names(self, class_names: Sequence[str] | None, n_columns: int) -> Sequence[str] | None:
        """A model's own names do not apply where an `output` function has made other columns of its scores."""
        if class_names is None or not callable(self._model.output) or len(class_names) == n_columns:
            return class_names
        are_the_models = list(class_names) == list(self._model.class_names or ())
        return None if are_the_models else class_names

    def _output(self, needs: Needs) -> str:
        """What the readout makes of the scores. The adapter has already applied any function of the user's."""
        output = self._model.output
        return "raw" if callable(output) or needs.raw_scores else output

    def _with_kinds(self, inputs: list[_Answered], needs: Needs, scores_second_class: bool) -> list[_Answered]:
        """Find what the scores mean. Where their values do not tell, and it matters, that takes one more call."""
        purpose = None
        if self._output(needs) != "raw":
            purpose = f"output={self._model.output!r}"
        elif scores_second_class:
            purpose = "Telling two classes apart by one score"

        kinds = [score_kind.kind_from_values(self._model, input.scores.cpu(), self._output(needs)) for input in inputs]
        unknown = [input for input, kind in zip(inputs, kinds, strict=True) if kind is ScoreKind.UNKNOWN]
        matters = purpose is not None or needs.decision or needs.score_kind
        watches = bool(unknown) and matters and not self._options.skip_model_checks
        by_operation = ScoreKind.UNKNOWN
        if watches:
            maskers, masks = [input.query.masker for input in unknown], [input.masks[:1] for input in unknown]
            by_operation = score_kind.kind_from_operation(self._batcher, self.as_given.runner(), maskers, masks)

        settled = []
        for input, kind in zip(inputs, kinds, strict=True):
            n_evals = input.n_evals
            if kind is ScoreKind.UNKNOWN:
                kind = score_kind.settle_unknown(input.scores, by_operation)
                n_evals += watches
            if kind is ScoreKind.LOGITS and self._model.has_independent_columns:
                kind = ScoreKind.INDEPENDENT_LOGITS
            if purpose is not None:
                score_kind.check_usable(kind, purpose)
            settled.append(input._replace(kind=kind, n_evals=n_evals))
        return settled

    def _with_both_classes(self, inputs: list[_Answered]) -> list[_Answered]:
        """A binary classifier may score only its second class, but either can be predicted or asked for."""
        if len({input.kind.is_logit for input in inputs}) > 1:
            raise ValueError(f"The model's scores could be logits or probabilities. {score_kind.SAY_WHICH}")
        kind = ScoreKind.BINARY_LOGITS if inputs[0].kind.is_logit else ScoreKind.PROBABILITIES
        self.as_given = replace(self.as_given, model=self._model.with_both_classes(kind))
        return [input._replace(scores=both_classes(input.scores, kind), kind=kind) for input in inputs]

    def _with_predictions(self, inputs: list[_Answered]) -> list[_Answered]:
        """Ask a classifier for its class where that may not be the highest scoring: in a tie, or under its own rule."""
        predictor = self._model.predictor
        if predictor is None or self._options.skip_model_checks:
            return inputs
        asked = [index for index, input in enumerate(inputs) if self._model.has_own_decision_rule or _is_tied(input)]
        runner = replace(self.as_given, model=predictor, function=predictor.function).runner()
        maskers, masks = [inputs[index].query.masker for index in asked], [inputs[index].masks[:1] for index in asked]
        with suppress(UnreadableScoresError):  # its predict gives no class, as LightGBM's under a custom objective
            for index, membership in zip(asked, self._batcher.scores(runner, maskers, masks), strict=True):
                n_evals = inputs[index].n_evals + 1
                inputs[index] = inputs[index]._replace(predicted=int(membership.argmax()), n_evals=n_evals)
        return inputs

    def _read_best_fill(self, input: _Answered, names: Sequence[str], needs: Needs, observed: Observed) -> Probe:
        """Read one input's probe. If its masker hides too little and offers another fill, probe again with that."""
        probe = self._read(input, names, needs, observed)
        masker, n_calls = better_fill(probe, self._batcher, self.as_given.runner())
        if masker is None:
            return replace(probe, n_evals=probe.n_evals + n_calls) if n_calls else probe
        (scores,) = self._scores([masker], [input.masks])
        n_evals = input.n_evals + n_calls + len(input.masks)
        refilled = input._replace(query=replace(input.query, masker=masker), scores=scores, n_evals=n_evals)
        return self._read(refilled, names, needs, observed)

    def _read(self, input: _Answered, names: Sequence[str], needs: Needs, observed: Observed) -> Probe:
        """Make sense of one input's scores: which are its targets, and what its outputs are."""
        query, scores = input.query, input.scores
        host_scores = scores.cpu()
        labels = self._model.labels
        best = int(host_scores[0].double().argmax()) if input.predicted is None else input.predicted
        targets = resolve_targets(query.target, best, names, labels)

        output = self._output(needs)
        units = "raw" if needs.raw_scores and not callable(self._model.output) else self._model.units
        readout = Readout(output, input.kind, torch.tensor(targets, device=scores.device))
        outputs = readout.check_finite(readout(scores))

        predicted = Predicted(best, names[best], float(readout.for_columns([best])(host_scores[:1])))
        decision = None
        if needs.decision:
            decision = find_decision(readout, targets, names, predicted, scores[:1], needs.margin)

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
            masks=input.masks,
            scores=scores,
            outputs=outputs,
            constant_targets=_constant_targets(scores, outputs),
            n_evals=input.n_evals,
            readout=readout,
            units=units,
            decision=decision,
            target_names=tuple(names[target] for target in targets),
            predicted=predicted,
            mirror=find_mirror(readout, host_scores, names),
            class_labels=numbers_unlike_indices(labels),
            is_too_light_to_tune=observed.is_too_light_to_tune,
        )

    def _with_mean_bases(self, probes: list[Probe]) -> list[Probe]:
        """The probe showed only the first background, but a game's output with none kept is the mean over all."""
        indices = [index for index, probe in enumerate(probes) if probe.game.features.backgrounds.count > 1]
        jobs = [_each_background_hidden(probes[index]) for index in indices]
        for index, outputs in zip(indices, self._batcher.run(self.as_given.runner(), jobs), strict=True):
            probe = probes[index]
            by_background = probe.readout.check_finite(outputs["values"])
            weights = probe.game.features.backgrounds.weights
            base = by_background.mean(0) if weights is None else weights.to(by_background) @ by_background
            ends = torch.stack([probe.outputs[0], base])
            game = replace(probe.game, ends=ends, background_outputs=by_background.cpu())
            probes[index] = replace(probe, game=game, n_evals=probe.n_evals + len(by_background))
        return probes


def _is_tied(input: _Answered) -> bool:
    """Whether several classes have the whole input's greatest score."""
    return int((input.scores[0] == input.scores[0].max()).sum()) > 1


def _has_two_classes(query: Query, class_names: Sequence[str] | None) -> bool:
    """Whether the user speaks of two classes of a model that has one column: by their names, or by labels."""
    if class_names is not None:
        return len(class_names) == 2
    return isinstance(query.target, Label)


def _each_background_hidden(probe: Probe) -> Job:
    count = probe.game.features.backgrounds.count
    return Job(probe.masker, probe.masks[1:2].expand(count, -1), {"values": probe.readout}, torch.arange(count))


def _constant_targets(scores: Tensor, outputs: Tensor) -> Tensor | None:
    is_constant = (outputs == outputs[0]).all(0)
    return is_constant if scores.is_floating_point() and is_constant.any() else None
