"""Shapley values with shap's options: its count of samples, its link, and its cut to a few features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from gpuxai.compat.budget import budget_within
from gpuxai.core.attribution import Attribution
from gpuxai.core.evaluator import N_ENDS, Evaluator, OutputName, Outputs
from gpuxai.core.features import Features
from gpuxai.core.method import Budgets, Needs, SamplingOptions
from gpuxai.core.probabilities import are_class_probabilities, in_unit_range
from gpuxai.engine.top_logits import TopLogits
from gpuxai.estimation.distributions import ShapleyDistribution
from gpuxai.estimation.estimators import attribute_samples, wants_surrogate
from gpuxai.estimation.evaluated import EvaluatedSample
from gpuxai.estimation.penalties import least_angle
from gpuxai.estimation.rounds import Estimate, estimate, estimate_with_samples
from gpuxai.methods import Shap

_LEAST_PROBABILITY = 1e-15  # where shap clips
_MOST_REFINED = 5  # shap explains all of a model's outputs, and the surrogate's cost grows with each


@dataclass(frozen=True, kw_only=True)
class KernelShap(Shap):
    """What `shap.KernelExplainer` computes, for every output of the model.

    Args:
        nsamples: the masks beside the two ends, or None to choose.
        logit: explain the log-odds of the mean probability over the background.
        top_k: keep this many features for each output, as shap's l1_reg="num_features(k)" does.
    """

    nsamples: int | None
    logit: bool
    top_k: int | None

    def requirements(self) -> Needs:
        return replace(super().requirements(), feature_map="never")

    def budgets(self, features: Features) -> Budgets:
        budgets = super().budgets(features)
        has_backgrounds = features.backgrounds.count > 1
        if self.nsamples is None:
            shaps_budget = 2 * features.count + 2048 + N_ENDS  # its nsamples="auto"
            shap_is_exact = shaps_budget >= budgets.most
            # Fewer masks than shap's suffice only where each background row has masks of its own.
            if has_backgrounds and not self.logit and not shap_is_exact:
                return budgets
            return budgets._replace(default=shaps_budget)

        n_masks = self.nsamples + N_ENDS  # a budget counts the ends, and shap's nsamples does not
        if n_masks < budgets.least:
            raise ValueError(
                f"nsamples={self.nsamples} is too small for {features.count} features: "
                f"the least is {budgets.least - N_ENDS}. Raise it, or leave it out."
            )
        if has_backgrounds:
            return budgets._replace(default=n_masks)
        return budgets._replace(default=budget_within(n_masks, features.count))

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        attributions = self._attribute_all_features(evaluator, options)
        if self.top_k is None:
            return attributions
        return [
            replace(attribution, values=least_angle(attribution.values, self.top_k), stderr=None)
            for attribution in attributions
        ]

    def _attribute_all_features(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        """Plain regression for every output, and then the surrogate, if it is wanted, for the greatest few."""
        games = evaluator.games
        use_surrogate = [
            wants_surrogate(self.estimator, game, budget) for game, budget in zip(games, options.budgets, strict=True)
        ]
        if not self.logit and not any(use_surrogate):
            return estimate(ShapleyDistribution(), "regression", evaluator, options)

        # This keeps a game's backgrounds together, as the log-odds of their mean needs.
        linked = _LogOddsEvaluator(evaluator) if self.logit else evaluator
        estimates = estimate_with_samples(ShapleyDistribution(), "regression", linked, options)
        attributions = []
        for game, plain, refine in zip(games, estimates, use_surrogate, strict=True):
            if refine:
                greatest = game.ends[0].argsort(descending=True, stable=True)[:_MOST_REFINED]
                attributions.append(self._refine_outputs(plain, greatest))
            else:
                attributions.append(plain.attribution)
        return attributions

    def _refine_outputs(self, plain: Estimate, columns: Tensor) -> Attribution:
        """Replace the values of these outputs by the surrogate's, which is fitted to the calls already made."""
        game = plain.evaluated.game
        outputs = plain.evaluated.outputs  # [M, C]
        targets = tuple(columns.tolist())

        logits = outputs[:, :0]
        sampled_outputs = outputs[N_ENDS:].cpu()
        if not self.logit and are_class_probabilities(sampled_outputs):
            top_logits = TopLogits.choose(sampled_outputs, targets, from_probabilities=True, device=outputs.device)
            logits = top_logits(outputs)

        narrowed = EvaluatedSample(
            game=replace(game, targets=targets, ends=game.ends[:, columns], spread=game.spread[columns]),
            sample=plain.evaluated.sample,
            outputs=outputs[:, columns],
            logits=logits,
        )
        (refined,) = attribute_samples(ShapleyDistribution(), self.estimator, [narrowed])
        values = plain.attribution.values.index_copy(0, columns.cpu(), refined.values)
        return replace(plain.attribution, values=values, stderr=None, estimator=refined.estimator)


def log_odds(outputs: Tensor) -> Tensor:
    """shap's link="logit"."""
    if not in_unit_range(outputs):
        raise ValueError("link='logit' needs probabilities, and the model's outputs leave 0 to 1. Use 'identity'.")
    return outputs.logit(_LEAST_PROBABILITY)


class _LogOddsEvaluator(Evaluator):
    """Gives the log-odds of another evaluator's values, and no other output."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self.games = [replace(game, ends=log_odds(game.ends), background_outputs=None) for game in evaluator.games]

    def evaluate(
        self,
        masks: Mapping[int, Tensor],
        *,
        outputs: Sequence[OutputName] = ("values",),
        backgrounds: Mapping[int, Tensor] | None = None,
    ) -> dict[int, Outputs]:
        probabilities = self._evaluator.values(masks, backgrounds)
        return {index: {"values": log_odds(values)} for index, values in probabilities.items()}
