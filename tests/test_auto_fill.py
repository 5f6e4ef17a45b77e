"""`fill="auto"`: the mean colour, unless that hides too little."""

import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torchvision import transforms

import gpuxai
from gpuxai import ImageExplainer, audit
from tests import oracles

GRID = {"segments": "grid", "n_segments": 4}
NORMALISE = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def scene(ground, channels=3):
    """Flat ground, with a small mid-grey thing in the first quarter."""
    image = torch.tensor(ground).view(-1, 1, 1).expand(channels, 16, 16).clone()
    image[:, 2:4, 2:4] = 0.5
    return image


def snow(batch):
    """One logit, from the brightness of the lower half."""
    return 20 * (batch[..., 8:, :].flatten(1).mean(1, keepdim=True) - 0.6)


def wolf_or_husky(batch):
    return torch.cat([snow(batch), torch.zeros(len(batch), 1)], 1)


def spot(batch):
    """One logit, which is 5 with a white spot in the first quarter, and 0 for any flat picture."""
    return 5 * (batch[:, :, 2:4, 2:4].mean((1, 2, 3)) - batch[:, :, 8:].mean((1, 2, 3)))[:, None] / 0.8


def spotted():
    image = torch.full((3, 16, 16), 0.2)
    image[:, 2:4, 2:4] = 1
    return image


def fill_of(explanation):
    return explanation.record.masking["fill"]


@pytest.mark.parametrize(
    ("model", "output"),
    [
        (wolf_or_husky, "softmax"),
        (wolf_or_husky, "raw"),
        (wolf_or_husky, "log_odds"),
        (wolf_or_husky, "sigmoid"),
        (lambda batch: wolf_or_husky(batch).softmax(1), "raw"),
        (snow, "sigmoid"),
        (snow, "raw"),
        (lambda batch: 100 + batch[:, :, 8:].mean((1, 2, 3)), "raw"),  # a regressor with a large offset
    ],
)
def test_snow_gets_the_credit_whatever_the_output(model, output):
    auto, black, mean = (
        ImageExplainer(model, output=output, **fill, **GRID).explain(scene(0.9))
        for fill in ({}, {"fill": "black"}, {"fill": "mean"})
    )
    assert (fill_of(auto), fill_of(mean)) == ("black", "mean")
    assert torch.equal(auto.values, black.values)
    assert auto.values[0, 2:].min() > 20 * mean.values.abs().max()


def test_the_values_are_the_shapley_values_of_the_recorded_fill():
    result = ImageExplainer(wolf_or_husky, output="softmax", **GRID).explain(scene(0.9))
    whole, none = torch.tensor([6.0, -12.0]).sigmoid()
    assert_close(result.base[0], none)
    assert_close(result.values[0], torch.tensor([0, 0, 0.5, 0.5]) * (whole - none))


@pytest.mark.parametrize(
    ("ground", "evidence", "fill"),
    [
        ([0.05] * 3, lambda colour: 0.3 - colour.mean(1), "white"),  # night
        ([0.5] * 3, lambda colour: 0.2 - (colour.mean(1) - 0.5).abs() - 0.1 * colour.mean(1), "white"),  # fog
        ([0.1, 0.7, 0.1], lambda colour: colour[:, 1] - colour[:, 0] - 0.1, "grey"),  # grass
    ],
)
def test_other_scenes_of_one_colour(ground, evidence, fill):
    def model(batch):
        logit = 30 * evidence(batch[:, :, 8:].mean((2, 3)))
        return nn.functional.pad(logit[:, None], (0, 9))

    result = ImageExplainer(model, **GRID).explain(scene(ground))
    assert fill_of(result) == fill
    assert result.base < 0 < result.values[0, 2:].min()


@pytest.mark.filterwarnings("ignore:No mask changed")
@pytest.mark.parametrize("output", ["raw", "softmax", "sigmoid", "log_odds"])
@pytest.mark.parametrize("target", [None, 1, [0, 1]])
@pytest.mark.parametrize("n_classes", [2, 10])
def test_an_ordinary_picture_costs_nothing_and_gets_the_means_values(output, target, n_classes):
    """With two classes, the hidden picture leaves each a half: over half of 0.99, and yet nothing of its lead."""

    def model(batch):
        return nn.functional.pad(spot(batch), (0, n_classes - 1))

    auto, mean = (
        ImageExplainer(model, output=output, fill=fill, **GRID).explain(spotted(), target=target)
        for fill in ("auto", "mean")
    )
    assert (auto.record, auto.n_evals) == (mean.record, mean.n_evals)
    assert torch.equal(auto.values, mean.values)


def test_trying_fills_costs_three_calls_and_one_more_probe():
    calls = {}
    for fill in ("auto", "black"):
        rows = []
        model = lambda batch, rows=rows: rows.append(len(batch)) or wolf_or_husky(batch)  # noqa: E731
        result = ImageExplainer(model, fill=fill, **GRID).explain(scene(0.9), budget=16)
        calls[fill] = result.n_evals
        assert result.n_evals == sum(rows)
    assert 3 < calls["auto"] - calls["black"] <= 3 + 8


@pytest.mark.filterwarnings("ignore:No mask changed")
def test_the_mean_stays_if_nothing_hides_more():
    assert fill_of(ImageExplainer(lambda batch: 100 + spot(batch), **GRID).explain(spotted())) == "mean"


def test_an_unlikely_target_shows_the_snow_against_it():
    husky, wolf = (
        ImageExplainer(wolf_or_husky, output="softmax", **GRID).explain(scene(0.9), target=target) for target in (1, 0)
    )
    assert husky.values[0, 2:].max() < -0.4
    assert_close(husky.values, -wolf.values)


def test_a_weak_probability_that_the_mean_takes_away_keeps_the_mean():
    result = ImageExplainer(lambda batch: spot(batch) - 6, output="sigmoid", **GRID).explain(spotted())
    assert fill_of(result) == "mean"


def test_each_of_several_labels_must_be_hidden():
    image = scene(0.9)
    image[:, 2:4, 2:4] = 0
    explainer = ImageExplainer(lambda batch: torch.cat([-spot(batch), snow(batch) / 2], 1), output="sigmoid", **GRID)
    assert fill_of(explainer.explain(image, target=0)) == "mean"
    assert explainer.explain(image, target=[0, 1]).values[1, 2:].min() > 0.3


def test_a_fill_that_breaks_the_model_is_passed_over():
    result = ImageExplainer(lambda batch: 5 + batch[:, :, 8:].mean((1, 2, 3)).log(), **GRID).explain(scene(0.9))
    assert fill_of(result) == "grey"


@pytest.mark.parametrize(
    "method",
    ["lime", "partition", "banzhaf", "anchors", "integrated_gradients", gpuxai.Occlusion(cells=2, window=1), "rise"],
)
def test_every_method_hides_with_the_chosen_fill(method):
    budget = 64 if method == "rise" else None
    auto, black = (
        ImageExplainer(wolf_or_husky, output="softmax", fill=fill, **GRID).explain(scene(0.9), method, budget=budget)
        for fill in ("auto", "black")
    )
    assert auto.record == black.record
    assert_close(auto.values, black.values)
    assert auto.heatmap()[8:].sum() > 0


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (scene(0.9, channels=1), {}),
        (scene(0.9)[0], {}),
        (scene(0.9, channels=5), {}),
        (scene(0.9), {"properties": ["colour", "sharpness"]}),
        (scene(0.9, channels=6)[None], {"volume": True}),
    ],
)
def test_other_kinds_of_input(image, options):
    auto, black = (
        ImageExplainer(wolf_or_husky, fill=fill, **options, **GRID).explain(image) for fill in ("auto", "black")
    )
    assert fill_of(auto) == "black"
    assert_close(auto.values, black.values)


def test_black_is_as_displayed_under_a_normalisation():
    picture = transforms.ToPILImage()(scene(0.9))
    transform = transforms.Compose([transforms.ToTensor(), NORMALISE])
    result = ImageExplainer(wolf_or_husky, transform, **GRID).explain(picture)
    assert fill_of(result) == "black"
    assert_close(result.base, snow(transform(Image.new("RGB", (16, 16)))[None])[0])


def test_the_record_of_a_normalised_tensor_gives_numbers_that_repeat_it():
    image = NORMALISE(scene(0.9))
    auto = ImageExplainer(wolf_or_husky, **GRID).explain(image)
    assert_close(torch.tensor(fill_of(auto)), NORMALISE(torch.zeros(3, 1, 1)).flatten())
    assert_close(ImageExplainer(wolf_or_husky, fill=fill_of(auto), **GRID).explain(image).values, auto.values)


def test_each_image_of_a_run_gets_its_own_fill(tmp_path):
    (tmp_path / "in").mkdir()
    for name, image in {"snow": scene(0.9), "night": scene(0.1)}.items():
        transforms.ToPILImage()(image).save(tmp_path / "in" / f"{name}.png")
    explainer = ImageExplainer(wolf_or_husky, transforms.ToTensor(), output="softmax", **GRID)
    run = gpuxai.run(explainer, tmp_path / "in", tmp_path / "out")
    assert run.settings["fill"] == "auto"
    assert (fill_of(run["snow.png"]), fill_of(run["night.png"])) == ("black", "white")


@pytest.mark.parametrize("image", [scene(0.9), NORMALISE(scene(0.9))])
def test_audits_hide_with_the_fill_of_the_explanation(image):
    explainer = ImageExplainer(wolf_or_husky, output="softmax", **GRID)
    explanation = explainer.explain(image)
    literal = ImageExplainer(wolf_or_husky, output="softmax", fill=fill_of(explanation), **GRID)
    for heatmap in (explanation, explanation.heatmap()):
        assert_close(audit.curves(explainer, image, heatmap).deletion, audit.curves(literal, image, heatmap).deletion)
    robustness = [audit.robustness(each, image, repeats=1).lipschitz for each in (explainer, literal)]
    assert robustness[0] == pytest.approx(robustness[1], rel=1e-3)

    by_mean = ImageExplainer(wolf_or_husky, output="softmax", fill="mean", **GRID).explain(image)
    assert audit.curves(explainer, image, by_mean).deletion[-1] == pytest.approx(float(by_mean.base))


def test_methods_are_compared_under_one_fill(image):
    explainer = ImageExplainer(oracles.conv_net().eval(), output="softmax", **GRID)
    (explanations,) = audit.compare(explainer, [image], ["shap", "gradcam"]).explanations
    assert {fill_of(each) for each in explanations.values()} == {fill_of(explainer.explain(image))}


def test_keeping_over_half_of_a_probability_is_too_much_even_with_little_of_the_lead():
    def model(batch):
        return spot(batch) + 8 * (batch[:, :, 8:].mean((1, 2, 3))[:, None] - 0.15)

    mean = ImageExplainer(model, output="sigmoid", fill="mean", **GRID).explain(spotted())
    assert 0.55 < mean.base < 0.7
    assert ImageExplainer(model, output="sigmoid", **GRID).explain(spotted()).base < 0.3


@pytest.mark.parametrize("offset", [0, 40, -46])
def test_a_regressors_offset_changes_nothing(offset):
    def age(batch):
        return offset + 10 * batch[:, :, :8, :8].mean((1, 2, 3)) - 5 * batch[:, :, 8:, 8:].mean((1, 2, 3))

    image = torch.full((3, 16, 16), 0.4)
    image[:, :8, :8] = 0.9
    assert ImageExplainer(age, **GRID).explain(image).values[0].tolist() == pytest.approx([3.75, 0, 0, 0.625], abs=1e-4)


@pytest.mark.parametrize(
    ("model", "output"),
    [(lambda batch: (-snow(batch)).sigmoid(), "raw"), (lambda batch: -wolf_or_husky(batch) - 1, "sigmoid")],
)
def test_snow_that_speaks_against_a_lone_probability_is_found(model, output):
    result = ImageExplainer(model, output=output, **GRID).explain(scene(0.9), target=0)
    assert result.values[0, 2:].max() < -0.4
