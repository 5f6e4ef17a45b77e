"""The evaluator that runs the model."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from gpuxai.core.evaluator import Evaluator, GradientContext, OutputName, Outputs
from gpuxai.core.masker import Rows
from gpuxai.core.model import ModelAdapter
from gpuxai.core.trees import TreeContext
from gpuxai.engine.batches import Batcher, Job, Reader
from gpuxai.engine.probe import Probe
from gpuxai.engine.runners import Runners
from gpuxai.engine.trees import tree_context

# An output that changes by a share of itself that is under both of these has only been rounded differently.
_NOISE_EPSILONS = 64  # times the machine epsilon of the scores' dtype
_MOST_NOISE = 1e-5


class ModelEvaluator(Evaluator):
    """Evaluates each game with the variant of the model that its probe chose, and counts the calls."""

    def __init__(self, model: ModelAdapter, probes: Sequence[Probe], runners: Runners, batcher: Batcher) -> None:
        self.games = [probe.game for probe in probes]
        self._model = model
        self._probes = probes
        self._runners = runners
        self._batcher = batcher
        self._n_evals = [probe.n_evals for probe in probes]
        self._logit_readers: dict[int, Reader] = {}
        self._is_open = True

    def close(self) -> None:
        """Refuse any more work, which would run the model in whatever mode the user has it in."""
        self._is_open = False

    def _check_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("This game's explanation has ended. Call it only from inside the method's attribute().")

    def n_evals(self, index: int) -> int:
        """The model calls for one input so far. Its probe counts; padding and checks for `compile` do not."""
        return self._n_evals[index]

    def evaluate(
        self,
        masks: Mapping[int, Tensor],
        *,
        outputs: Sequence[OutputName] = ("values",),
        backgrounds: Mapping[int, Tensor] | None = None,
    ) -> dict[int, Outputs]:
        self._check_open()
        jobs = {}
        for index, game_masks in masks.items():
            probe = self._probes[index]
            readers = {name: self._reader(index, name) for name in outputs if name != "map"}
            map_reader = probe.map_reader if "map" in outputs else None
            named_backgrounds = (backgrounds or {}).get(index)
            jobs[index] = Job(probe.masker, game_masks, readers, named_backgrounds, map_reader=map_reader)

        results = self._run(jobs)
        for index in _not_finite(results):
            self._mend_or_raise(index, jobs[index], results[index])
        for index, result in results.items():
            if "values" in result:
                _remove_rounding_noise(result["values"], self._probes[index])
        return {index: results[index] for index in masks}

    def _reader(self, index: int, name: OutputName) -> Reader:
        probe = self._probes[index]
        if name == "values":
            return probe.readout
        if name == "logits":
            if index not in self._logit_readers:
                self._logit_readers[index] = probe.logit_reader()
            return self._logit_readers[index]
        if probe.decision is None:
            raise ValueError("A method that reads the decision must say so in its requirements().")
        return probe.decision

    def _run(self, jobs: Mapping[int, Job]) -> dict[int, dict[OutputName, Tensor]]:
        """Run the jobs of each tuning together, so that they share batches."""
        results: dict[int, dict[OutputName, Tensor]] = {}
        by_tuning = defaultdict(list)
        for index, job in jobs.items():
            if len(job.masks):
                by_tuning[self._probes[index].tuning].append(index)
            else:
                no_scores = self._probes[index].scores[:0]
                results[index] = {name: read(no_scores) for name, read in job.readers.items()}

        # Changing the tuning copies the weights again, so begin with the one that is loaded.
        groups = sorted(by_tuning.values(), key=lambda indices: not self._runners.is_ready(self._probes[indices[0]]))
        for indices in groups:
            runner = self._runners.for_input(self._probes[indices[0]])
            results.update(zip(indices, self._batcher.run(runner, [jobs[index] for index in indices]), strict=True))
            del runner  # with its copy of the weights, before the next is made
            for index in indices:
                self._n_evals[index] += jobs[index].n_rows
        return results

    def _mend_or_raise(self, index: int, job: Job, result: dict[OutputName, Tensor]) -> None:
        """16 bits may overflow on a mask that the probe did not meet, so run such masks again on the model as given."""
        probe = self._probes[index]
        if probe.tuning is not None:
            is_finite = [columns.isfinite().flatten(1).all(1) for columns in result.values()]
            is_broken = ~torch.stack(is_finite).all(0).cpu()
            backgrounds = None if job.backgrounds is None else job.backgrounds[is_broken]
            retry = replace(job, masks=job.masks[is_broken], backgrounds=backgrounds)
            (mended,) = self._batcher.run(self._runners.as_given.runner(), [retry])
            self._n_evals[index] += retry.n_rows
            for name, columns in result.items():
                columns[is_broken] = mended[name]
        for name, columns in result.items():
            if name != "map":  # the estimator does without a map that it cannot learn
                probe.readout.check_finite(columns)

    def end_logits(self, index: int) -> Tensor:
        return self._reader(index, "logits")(self._probes[index].scores[:2])

    def with_gradients(self, index: int, work: Callable[[GradientContext], Tensor]) -> Tensor:
        """If memory runs out, `work` starts again with half the batch."""
        self._check_open()
        probe = self._probes[index]
        as_given = self._runners.as_given
        forward = as_given.runner().forward
        image, baselines = self._image_and_baselines(probe)

        def scores(batch: Tensor) -> Tensor:
            self._n_evals[index] += len(batch)
            result = forward(batch.clone(), len(batch))  # a copy, as the model may write to its input
            if batch.requires_grad and not result.requires_grad:
                raise ValueError(
                    "The model's scores carry no gradients. Remove any no_grad or NumPy from it, or use 'shap'."
                )
            return result

        function = as_given.function
        while True:
            context = GradientContext(
                module=function if isinstance(function, nn.Module) else self._model.module,
                scores=scores,
                outputs=probe.readout,
                scores_are_the_modules=isinstance(function, nn.Module) and not callable(self._model.output),
                adds_first_class=self._model.one_column_kind is not None,
                targets=probe.game.targets,
                image=image,
                baselines=baselines,
                channel_axis=probe.masker.channel_axis,
                batch_size=max(1, self._batcher.size // 2),  # a backward pass keeps every activation
            )
            try:
                with torch.enable_grad():
                    return work(context).detach()
            except (RuntimeError, MemoryError) as error:
                self._batcher.halve(self._batcher.size, error)

    def _image_and_baselines(self, probe: Probe) -> tuple[Tensor, Tensor]:
        """The whole image as a batch of one, and the wholly hidden image with each background."""
        format = self._runners.as_given.format
        n_backgrounds = probe.game.features.backgrounds.count
        masks = probe.masks[[0] + [1] * n_backgrounds]
        backgrounds = torch.tensor([0, *range(n_backgrounds)], device=format.device)
        images = probe.masker.renderer(format)(Rows(masks.to(format.device), masks, backgrounds))
        if not images.is_floating_point():
            raise TypeError("Gradients need a floating-point input. Give a float image, or use 'shap'.")
        return images[:1], images[1:]

    def trees(self) -> TreeContext:
        return tree_context(self._model, self._probes, self._batcher, self._runners.as_given)


def _not_finite(results: Mapping[int, Outputs]) -> list[int]:
    """The games that have a NaN or infinite output, found with one wait for the device."""
    indices = [index for index, result in results.items() for _ in result]
    flags = [columns.isfinite().all() for result in results.values() for columns in result.values()]
    is_finite = torch.stack(flags).tolist() if flags else []
    return list(dict.fromkeys(index for index, finite in zip(indices, is_finite, strict=True) if not finite))


def _remove_rounding_noise(values: Tensor, probe: Probe) -> None:
    """Keep a constant game constant, in place. Batches of another size round differently, which no mask causes."""
    if probe.constant_targets is None:
        return
    whole = probe.outputs[0]
    rounding = min(_NOISE_EPSILONS * torch.finfo(probe.scores.dtype).eps, _MOST_NOISE) * whole.abs()
    is_constant = probe.constant_targets & ((values - whole).abs() <= rounding).all(0)
    values.copy_(torch.where(is_constant, whole, values))
