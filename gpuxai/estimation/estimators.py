"""From evaluated masks to attributions, by plain regression or through the surrogate."""

from collections.abc import Callable, Sequence
from operator import itemgetter

from torch import Tensor

from gpuxai.core.checks import is_out_of_memory
from gpuxai.core.evaluator import Game
from gpuxai.core.features import Bins, Features, least_budget
from gpuxai.estimation import refinement
from gpuxai.estimation.distributions import AnyDistribution, BinDistribution
from gpuxai.estimation.evaluated import EvaluatedSample, FittedAttribution
from gpuxai.estimation.regression import Design, Fit, Regression, pad
from gpuxai.estimation.uncertainty import Uncertainty

ESTIMATORS = ("auto", "regression", "surrogate", "feature_map")
_MOST_SURROGATE_MASKS = 1 << 18  # past this, the free masks would add as much noise as the surrogate removes

# From one input's features, values [T, D] and variance [T, D] to the values and variance of a fit on fewer features.
Select = Callable[[Features, Tensor, Tensor], tuple[Tensor, Tensor]]


def wants_surrogate(estimator: str, game: Game, n_masks: int) -> bool:
    """Whether a sample of `n_masks` is to be refined by the surrogate.

    "auto" chooses it for features that have neighbours, as regions and words do, and wherever the model has a
    feature map; unless the model is so fast that the surrogate's arithmetic would take longer than the calls that it
    saves.
    """
    if estimator in ("surrogate", "feature_map") and isinstance(game.features.neighbourhood, Bins):
        raise ValueError("LIME on a table draws new values for each mask, which no surrogate can copy. Use 'auto'.")
    if game.features.is_enumerated_by(n_masks):  # plain regression is then exact
        return False
    if estimator != "auto":
        return estimator != "regression"
    if game.cheap or n_masks >= _MOST_SURROGATE_MASKS:
        return False
    return game.features.has_feature_map or game.features.geometry.neighbour_pairs is not None


def attribute_samples(
    distribution: AnyDistribution,
    estimator: str,
    evaluated_samples: Sequence[EvaluatedSample],
    select: Select | None = None,
) -> list[FittedAttribution]:
    """Attribute each sample's game. Those that get the same estimator are solved together."""
    plain: list[int] = []
    refined: list[int] = []
    with_map: list[int] = []
    for index, evaluated in enumerate(evaluated_samples):
        if not wants_surrogate(estimator, evaluated.game, evaluated.n_masks):
            plain.append(index)
        elif evaluated.maps is None:
            refined.append(index)
        else:
            with_map.append(index)

    attributions: dict[int, FittedAttribution] = {}

    def solve(indices: list[int], use_surrogate: bool) -> None:
        batch = [evaluated_samples[index] for index in indices]
        attributions.update(zip(indices, _attribute_batch(distribution, batch, use_surrogate, select), strict=True))

    if plain:
        solve(plain, use_surrogate=False)
    for index in with_map:  # the cells of one map are a batch already
        solve([index], use_surrogate=True)
    if refined:
        most_masks = max(evaluated_samples[index].n_masks for index in refined)
        step = refinement.inputs_at_once(most_masks, evaluated_samples[0].outputs.device)
        for start in range(0, len(refined), step):
            solve(refined[start : start + step], use_surrogate=True)
    return [attributions[index] for index in range(len(evaluated_samples))]


def _attribute_batch(
    distribution: AnyDistribution, batch: Sequence[EvaluatedSample], use_surrogate: bool, select: Select | None
) -> list[FittedAttribution]:
    """Fit G samples at once on the device, padded to one shape, and then cut each one's result out on the CPU."""
    outputs = pad([evaluated.outputs for evaluated in batch])  # [G, M, T]
    design = Design.of([evaluated.sample for evaluated in batch], distribution.constrained, outputs.device)
    regression = Regression(design)
    fit = regression.fit(outputs)
    refined = None
    if use_surrogate and not isinstance(distribution, BinDistribution):
        try:
            refined = refinement.refine(distribution, batch, regression, fit, outputs)
            fit = refined.fit
        except Exception as error:
            # The model calls are made, and must not be lost for lack of memory. The plain fit then stands.
            if not is_out_of_memory(error):
                raise
    if select is not None:
        fit = _keep_selected(regression, fit, [evaluated.game for evaluated in batch], select)

    unchanged = (outputs == outputs[:, :1]) | ~design.valid_rows[:, :, None]
    all_constant = unchanged.all(1).cpu()  # [G, T]
    all_fidelity = regression.fidelity(outputs, fit.residuals).cpu().masked_fill(all_constant, 0)
    all_values = fit.values.cpu()
    all_bases = fit.base.cpu()
    all_uncertainty = fit.uncertainty.map(Tensor.cpu)

    attributions = []
    for index, evaluated in enumerate(batch):
        game = evaluated.game
        targets = slice(game.n_targets)
        features = slice(game.n_features)
        values = all_values[index, targets, features]
        constant = all_constant[index, targets]
        uncertainty = all_uncertainty.map(itemgetter((index, targets, features)))
        # A feature that was not selected has a value of exactly zero, and no error.
        variance = uncertainty.squared_stderr() + game.precision_variance(values) * (values != 0)

        can_fit_line = evaluated.maps is None or evaluated.n_masks >= least_budget(game.n_features)
        estimator, fallback = "regression", None
        if refined is not None:
            estimator, fallback = refined.outcome(index, constant)
        elif use_surrogate:
            fallback = "memory ran out"
        attributions.append(
            FittedAttribution(
                values=values.clone(),
                stderr=variance.sqrt(),
                base=all_bases[index, targets].clone(),
                fidelity=all_fidelity[index, targets].clone() if can_fit_line else None,
                constant=constant,
                estimator=estimator,
                stop="enumerated" if evaluated.sample.complete else "budget",
                fallback=fallback,
                uncertainty=uncertainty,
            )
        )
    return attributions


def _keep_selected(regression: Regression, fit: Fit, games: Sequence[Game], select: Select) -> Fit:
    """Refit each input on its selected features. The weighted mean of the fitted outputs stays as it was."""
    variances = fit.uncertainty.squared_stderr()
    selected_values = []
    selected_variances = []
    for index, game in enumerate(games):
        features = slice(game.n_features)
        values, variance = select(game.features, fit.values[index, :, features], variances[index, :, features])
        selected_values.append(values)
        selected_variances.append(variance)
    values = pad(selected_values)

    # What the dropped features explained of each output goes back into its residual. Row 1 has none kept: the base.
    dropped = regression.output_change(fit.values - values)  # [G, M, T]
    return Fit(
        values=values,
        base=fit.base - dropped[:, 1],
        uncertainty=Uncertainty.known(pad(selected_variances)),
        residuals=fit.residuals + dropped,
    )
