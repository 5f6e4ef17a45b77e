"""Each game's sample of masks, and the model's outputs on it, as they grow. No model call is made twice."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from gpuxai.core.evaluator import Evaluator, OutputName
from gpuxai.estimation.background_groups import BackgroundGroups
from gpuxai.estimation.distributions import AnyDistribution, ShapleyDistribution, UniformSizeDistribution, sample_for
from gpuxai.estimation.evaluated import EvaluatedSample
from gpuxai.estimation.sampling import Sample
from gpuxai.estimation.size_sampling import STAGE_STARTS, SizeSampler, is_saturating
from gpuxai.estimation.surrogate import MOST_TRAINING_ROWS


class GrowingSamples:
    """It starts from each game's two ends, which cost no call.

    Args:
        refined: the indices of the games that the surrogate is to refine. Only for those are logits and feature maps
            read, and masks drawn where the output varies.
    """

    def __init__(
        self, distribution: AnyDistribution, evaluator: Evaluator, seed: int, refined: Collection[int]
    ) -> None:
        self._distribution = distribution
        self._evaluator = evaluator
        self._seed = seed
        self._refined = refined
        self._samplers: dict[int, SizeSampler] = {}  # of the games whose masks are drawn by the output's spread
        self._known: list[dict[OutputName, Tensor]] = [{"values": game.ends} for game in evaluator.games]
        for index, game in enumerate(evaluator.games):
            if refined:
                self._known[index]["logits"] = evaluator.end_logits(index)
            if index in refined and game.end_maps is not None:
                self._known[index]["map"] = game.end_maps
        self._has_piloted = False

    def grow_to(self, n_masks: Mapping[int, int]) -> list[EvaluatedSample]:
        """These games' samples at these sizes. Each must begin with the game's last one, as `rounds` ensures."""
        if not self._has_piloted:
            self._pilot(n_masks)
        for stage_start in STAGE_STARTS[1:]:
            early = [index for index in n_masks if index in self._samplers and self._n_known(index) < stage_start]
            self._evaluate({index: self._sample(index, min(n_masks[index], stage_start)) for index in early})
        samples = {index: self._sample(index, count) for index, count in n_masks.items()}
        # Feature maps are large, so they are read only for the masks that the surrogate learns from.
        self._evaluate({index: samples[index] for index in samples if "map" in self._known[index]}, MOST_TRAINING_ROWS)
        self._evaluate(samples)

        evaluated_samples = []
        for index, sample in samples.items():
            known = self._known[index]
            outputs = known["values"]
            evaluated = EvaluatedSample(
                game=self._evaluator.games[index],
                sample=sample,
                outputs=outputs,
                logits=known.get("logits", outputs[:, :0]),
                maps=known.get("map"),
                spread=self._samplers[index].spread if index in self._samplers else None,
                seed=self._seed,
            )
            evaluated_samples.append(evaluated)
        return evaluated_samples

    def _pilot(self, n_masks: Mapping[int, int]) -> None:
        """Evaluate the first few masks, which show whether the rest should be drawn by the output's spread."""
        self._has_piloted = True
        distribution = self._distribution
        # Under a fair coin all masks have nearly one size, so there is nothing to gain by choosing it.
        if not isinstance(distribution, ShapleyDistribution | UniformSizeDistribution):
            return
        n_pilot = STAGE_STARTS[0]
        samples = {
            index: self._sample(index, count)
            for index, count in n_masks.items()
            if index in self._refined and count >= 2 * n_pilot
        }
        self._evaluate(samples, n_pilot)
        for index, sample in samples.items():
            if is_saturating(self._known[index]["values"]):
                has_map = "map" in self._known[index]
                self._samplers[index] = SizeSampler(distribution, sample.masks[:n_pilot], self._seed, has_map)

    def _n_known(self, index: int) -> int:
        return len(self._known[index]["values"])

    def _sample(self, index: int, n_masks: int) -> Sample:
        if index in self._samplers:
            return self._samplers[index].sample(n_masks, self._known[index]["values"])
        if isinstance(self._evaluator, BackgroundGroups):
            return self._evaluator.sample(index, self._distribution, n_masks, self._seed)
        return sample_for(self._distribution, self._evaluator.games[index].features, n_masks, self._seed)

    def _evaluate(self, samples: Mapping[int, Sample], stop: int | None = None) -> None:
        """Evaluate the masks that each sample has beyond those already known, up to row `stop`."""
        new_masks = {}
        new_keys = {}
        for index, sample in samples.items():
            rows = slice(self._n_known(index), stop)
            if len(sample.masks[rows]):
                new_masks[index] = sample.masks[rows]
                if sample.keys is not None:
                    new_keys[index] = sample.keys[rows]
        if not new_masks:
            return

        names: list[OutputName] = ["values", "logits"] if self._refined else ["values"]
        if any("map" in self._known[index] and self._n_known(index) < MOST_TRAINING_ROWS for index in new_masks):
            names.append("map")
        # Only LIME on a table has keys. It has no background rows to name, so its evaluator reads `backgrounds` as
        # the seed of each mask's random feature values.
        for index, new in self._evaluator.evaluate(new_masks, outputs=names, backgrounds=new_keys).items():
            known = self._known[index]
            for name in known.keys() & new.keys():
                known[name] = torch.cat([known[name], new[name]])
