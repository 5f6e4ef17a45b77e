"""A run goes on with the same model, however it is run, and with no other."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from torch import nn

import gpuxai
from gpuxai import ImageExplainer, TabularExplainer, TextExplainer
from tests import models

ROWS, DIAGNOSES = (array[::4] for array in load_breast_cancer(return_X_y=True))
ROWS = ROWS[:, :6]
TEXTS = ["fine film", "unlikely , but good", "not bad"]
PLAIN = gpuxai.Shap(estimator="regression")


class LeaveOneOut(gpuxai.Method):
    def attribute(self, game):
        return -game(~torch.eye(game.n_features, dtype=torch.bool)).T


class Spent(gpuxai.Method):
    def attribute(self, game):
        return torch.full((1, game.n_features), float(game.budget))


@pytest.fixture
def resume(tmp_path):
    """Explain all inputs but the last with one explainer, and give a function that goes on with another."""

    def given(inputs):
        if not isinstance(inputs[0], Image.Image):
            return inputs
        (tmp_path / "photos").mkdir(exist_ok=True)
        for index, photo in enumerate(inputs):
            photo.save(tmp_path / f"photos/{index}.png")
        return tmp_path / "photos"

    def begin(explainer, inputs, method="shap", **options):
        gpuxai.run(explainer, given(inputs[:-1]), tmp_path / "out", method, **options)

        def go_on(explainer, method=method, **changes):
            run = gpuxai.run(explainer, given(inputs), tmp_path / "out", method, **options | changes)
            assert (len(run), run.failures) == (len(inputs), {})
            return run

        return go_on

    return begin


@pytest.fixture
def photos(photo):
    return [photo.rotate(angle) for angle in (0, 40, 80)]


def edit_settings(folder, without=(), **changes):
    stored = json.loads((folder / "out/run.json").read_text())
    stored["settings"] = {key: value for key, value in stored["settings"].items() if key not in without} | changes
    (folder / "out/run.json").write_text(json.dumps(stored))


def as_released(folder):
    """The first release stored none of these."""
    edit_settings(folder, without=("hidden_scores", "rounding", "vocabulary"))


@pytest.mark.parametrize("method", ["tree", gpuxai.Tree(background=False), "shap", "lime", "anchors", LeaveOneOut()])
@pytest.mark.parametrize("kind", [RandomForestClassifier, ExtraTreesClassifier])
def test_a_forest_with_another_seed_is_refused(resume, kind, method):
    """Extra trees fit every training row, so they agree on each whole row and on the base."""

    def explainer(seed, **options):
        return TabularExplainer(kind(10, random_state=seed).fit(ROWS, DIAGNOSES), ROWS[:20], **options)

    go_on = resume(explainer(0), ROWS[:3], method)
    with pytest.raises(ValueError, match="other scores"):
        go_on(explainer(1))
    go_on(explainer(0, batch_size=7))


@pytest.mark.parametrize("kind", [ExtraTreesClassifier, HistGradientBoostingClassifier])
def test_finished_rows_alone_tell_other_trees(resume, tmp_path, kind):
    go_on = resume(TabularExplainer(kind(random_state=0).fit(ROWS, DIAGNOSES), ROWS[:20]), ROWS[:3], "tree")
    retrained = TabularExplainer(kind(random_state=1, max_features=0.5).fit(ROWS, DIAGNOSES), ROWS[:20])
    edit_settings(tmp_path, **gpuxai.run(retrained, ROWS[:1], tmp_path / "other", "tree").settings)
    with pytest.raises(ValueError, match="trees give other scores for '0'"):
        go_on(retrained)


@pytest.mark.parametrize("method", ["shap", "lime", "anchors", "occlusion", LeaveOneOut()])
@pytest.mark.parametrize("released", [False, True])
def test_another_tokenizer_with_the_same_weights_is_refused(resume, tmp_path, method, released):
    def explainer(swapped):
        model, tokenizer = models.bert()
        if swapped:  # two words that the reference text lacks
            described = json.loads(tokenizer.backend_tokenizer.to_str())
            vocabulary = described["model"]["vocab"]
            vocabulary["fine"], vocabulary["good"] = vocabulary["good"], vocabulary["fine"]
            core = tokenizer.backend_tokenizer.from_str(json.dumps(described))
            tokenizer = type(tokenizer)(tokenizer_object=core, pad_token="[PAD]", mask_token="[MASK]")
        return TextExplainer(model, tokenizer)

    go_on = resume(explainer(False), TEXTS, method)
    if released:
        as_released(tmp_path)
    with pytest.raises(ValueError, match="other scores for '0'" if released else "another vocabulary"):
        go_on(explainer(True))
    go_on(explainer(False))


class Tempered(nn.Module):
    """Its temperature is no weight, and acts only on images that are not the reference input."""

    def __init__(self, temperature, reference):
        super().__init__()
        self.net, self.temperature, self.reference = models.pair()[0], temperature, reference

    def forward(self, images):
        is_reference = (images - self.reference).flatten(1).abs().amax(1, keepdim=True) < 1e-6
        is_plain = images.flatten(2).std(2).amax(1, keepdim=True) < 1e-6
        return self.net(images) / torch.where(is_reference | is_plain, 1, self.temperature)


@pytest.mark.parametrize("method", [PLAIN, "lime", "rise", "integrated_gradients", "gradcam", "anchors", LeaveOneOut()])
def test_another_temperature_with_the_same_weights_is_refused(resume, photos, method):
    options = {"segments": "grid", "n_segments": 4, "fill": "mean"}
    factory = ImageExplainer(*models.pair(), **options).masker
    reference = factory(factory.reference_input()).render(torch.ones(1, 4, dtype=torch.bool))

    def explainer(temperature, **more):
        return ImageExplainer(Tempered(temperature, reference), models.pair()[1], **options, **more)

    go_on = resume(explainer(1.0), photos, method, **({"budget": 200} if method in ("rise", "anchors") else {}))
    with pytest.raises(ValueError, match="other scores for"):
        go_on(explainer(1.02))
    go_on(explainer(1.0, batch_size=3, precision="full"))


def by_words(weights, if_empty=0.0):
    def probabilities(texts):
        logits = [sum(weights.get(word, 0.0) for word in text.split()) if text else if_empty for text in texts]
        return torch.tensor([[0, logit] for logit in logits]).softmax(1)

    return TextExplainer(probabilities, output="probability")


def test_a_change_in_a_saturated_probability_is_refused(resume):
    go_on = resume(by_words({"fine": 8.0}), ["fine film", "bad"])
    with pytest.raises(ValueError, match="other scores for '0'"):
        go_on(by_words({"fine": 8.5}))  # from 0.9997 to 0.9998


@pytest.mark.parametrize("method", ["shap", "partition", "occlusion", LeaveOneOut(), "lime"])
def test_a_change_that_shows_only_with_everything_hidden_is_refused(resume, tmp_path, method):
    go_on = resume(by_words({"fine": 1.0}), TEXTS, method)
    if method != "lime":  # whose base is an intercept
        as_released(tmp_path)
    with pytest.raises(ValueError, match="other scores"):
        go_on(by_words({"fine": 1.0}, if_empty=0.1))


def test_another_splitter_or_output_function_of_the_same_name_is_refused(resume):
    def explainer(pattern=r"[a-z]+", power=1):
        return TextExplainer(
            lambda texts: torch.tensor([1.0 + text.count("fine") for text in texts]),
            features=lambda text: [match.span() for match in re.finditer(pattern, text)],
            output=lambda scores: scores**power,
        )

    go_on = resume(explainer(), ["fine_film", "bad"])
    with pytest.raises(ValueError, match="'0' is now cut into other features"):
        go_on(explainer(pattern=r"[a-z_]+"))
    with pytest.raises(ValueError, match="other scores for '0'"):
        go_on(explainer(power=2))


def test_a_refusal_deletes_no_result(tmp_path):
    gpuxai.run(by_words({"fine": 1.0}), TEXTS, tmp_path)
    with pytest.raises(ValueError, match="other scores"):
        gpuxai.run(by_words({"fine": 2.0}), [*TEXTS[:2], "changed"], tmp_path, redo_changed=True)
    assert len(gpuxai.open_run(tmp_path)) == 3


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 3))


STANDARD = (ROWS - ROWS.mean(0)) / ROWS.std(0)


@pytest.mark.parametrize("output", ["raw", "probability", "log_odds"])
@pytest.mark.parametrize(
    ("method", "options"),
    [("shap", {}), ("shap", {"fill": "similar"}), ("lime", {}), ("banzhaf", {}), ("partition", {}), ("anchors", {})],
)
def test_the_same_model_resumes_in_another_type_and_batch_size(resume, output, method, options):
    go_on = resume(TabularExplainer(network(), STANDARD[:12], output=output, **options), STANDARD[20:23], method)
    go_on(TabularExplainer(network().double(), STANDARD[:12], output=output, batch_size=5, **options))


def test_the_same_model_resumes_from_a_sampled_background(resume):
    background = np.random.default_rng(0).lognormal(size=(3000, 6))
    go_on = resume(TabularExplainer(network(), background), STANDARD[:2], budget=14)
    go_on(TabularExplainer(network(), background, batch_size=999))


def test_sixteen_bit_weights_resume_in_float32_and_other_weights_do_not(resume, tmp_path):
    go_on = resume(
        TabularExplainer(network().bfloat16(), STANDARD[:4], output="probability"), STANDARD[20:29], budget=14
    )
    as_released(tmp_path)
    tuned = network().bfloat16().float()
    go_on(TabularExplainer(tuned, STANDARD[:4], output="probability"))
    with torch.no_grad():
        tuned[-1].bias += 1e-3
    with pytest.raises(ValueError, match="other weights"):
        go_on(TabularExplainer(tuned, STANDARD[:4], output="probability"))


@pytest.mark.parametrize(("device", "error"), [("cpu", 1e-4), ("cuda", 2e-3)])
@pytest.mark.parametrize("output", ["raw", "softmax"])
def test_another_devices_rounding_is_allowed(resume, tmp_path, device, error, output):
    def explainer(error):
        def function(rows):
            scores = 20 * net(torch.as_tensor(rows).float())
            return scores * (1 + error * (1e3 * scores.round(decimals=1)).sin())

        return TabularExplainer(function, STANDARD[:8], output=output)

    net = network()
    go_on = resume(explainer(0), STANDARD[20:29])
    edit_settings(tmp_path, without=["rounding"], device=device)
    go_on(explainer(error))


@pytest.mark.parametrize("precision", ["bfloat16", "auto"])
def test_budget_estimator_tolerance_and_precision_may_differ(resume, photos, precision):
    def explainer(**options):
        return ImageExplainer(*models.pair(), segments="grid", n_segments=9, **options)

    go_on = resume(explainer(precision=precision), photos, PLAIN, budget=64)
    run = go_on(explainer(precision="full"), gpuxai.Shap(), budget=80, tolerance=0.01)
    assert [one.record.budget for one in run.values()] == [64, 64, 80]


def test_a_users_method_that_reads_its_budget_may_get_another(resume):
    resume(by_words({"fine": 1.0}), TEXTS, Spent(), budget=10)(by_words({"fine": 1.0}), budget=20)


@pytest.mark.parametrize(
    ("before", "remedy"),
    [
        ({"fill": "mean"}, "pass fill='mean' (--fill mean)"),
        ({"fill": "#00ff00"}, f"pass fill='#00ff00' (--fill {shlex.quote('#00ff00')})"),
        ({"n_segments": 4}, "pass n_segments=4 (--n-segments 4)"),
        ({"output": "log_odds"}, "pass output='log_odds' (--output log_odds)"),
        ({"output": torch.tanh}, "pass the same output as before"),
    ],
)
def test_a_refusal_names_the_image_option_to_pass(resume, photos, before, remedy):
    options = {"segments": "grid", "n_segments": 9}
    go_on = resume(ImageExplainer(*models.pair(), **options | before), photos, PLAIN, budget=64)
    with pytest.raises(ValueError, match=re.escape(f", so {remedy}. Resume")):
        go_on(ImageExplainer(*models.pair(), **options))
    go_on(ImageExplainer(*models.pair(), **options | before))


def test_a_refusal_names_any_other_option_to_pass(resume):
    def explainer(**options):
        return TabularExplainer(network(), STANDARD[:12], **{"n_background": 4} | options)

    go_on = resume(explainer(), STANDARD[:2], gpuxai.Banzhaf(), target=[0, 2])
    for arguments, options, remedy in [
        ([explainer(n_background=None)], {}, "pass n_background=4 (--n-background 4)"),
        ([explainer(), "lime"], {}, "pass method='banzhaf' (--method banzhaf)"),
        ([explainer()], {"target": None}, "pass target=[0, 2] (--target 0 --target 2)"),
        ([explainer()], {"seed": 1}, "pass seed=0 (--seed 0)"),
    ]:
        with pytest.raises(ValueError, match="otherwise: [^;]*" + re.escape(f", so {remedy}. Resume")):
            go_on(*arguments, **options)


def test_a_refusal_names_a_texts_fill_and_a_methods_option(resume):
    go_on = resume(TextExplainer(models.sentiment, fill="mask"), TEXTS, gpuxai.Lime(top_k=1))
    with pytest.raises(ValueError, match=r"pass fill='mask' \(--fill mask\).*give Lime top_k=1"):
        go_on(TextExplainer(models.sentiment), "lime")


def test_a_change_that_touches_one_finished_row_is_refused(tmp_path):
    rows = np.random.default_rng(0).normal(size=(25, 3))
    rows[:, 2] = np.isin(np.arange(25), [3, 22])
    gpuxai.run(TabularExplainer(lambda x: x[:, 0] + 4 * x[:, 2], rows[5:15]), rows[:20], tmp_path)
    with pytest.raises(ValueError, match="other scores for '3'"):
        gpuxai.run(TabularExplainer(lambda x: x[:, 0] - 4 * x[:, 2], rows[5:15]), rows, tmp_path)


@pytest.mark.parametrize(("offset", "slope"), [(101_325, 10), (1e4, 1)])
def test_a_large_constant_hides_no_other_model(tmp_path, offset, slope):
    rows = np.random.default_rng(0).normal(size=(25, 3))
    gpuxai.run(TabularExplainer(lambda x: offset + slope * x[:, 0], rows[:20]), rows[:20], tmp_path)
    with pytest.raises(ValueError, match="other scores"):
        gpuxai.run(TabularExplainer(lambda x: offset + slope * x[:, 1], rows[:20]), rows, tmp_path)


def test_features_of_other_names_are_not_mixed(tmp_path):
    model = ExtraTreesClassifier(3, random_state=0).fit(pd.DataFrame(ROWS, columns=list("abcdef")), DIAGNOSES)
    unnamed = TabularExplainer(model, ROWS[:5], feature_names=[f"feature {index}" for index in range(6)])
    gpuxai.run(unnamed, ROWS[:2], tmp_path)
    named = TabularExplainer(model, ROWS[:5])
    with pytest.raises(ValueError, match="made otherwise"):
        gpuxai.run(named, ROWS[:3], tmp_path)
    assert torch.equal(named.explain(pd.Series(ROWS[9])).values, unnamed.explain(ROWS[9]).values)
