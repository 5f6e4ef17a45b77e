"""The shap and captum front ends against their peers: the same user code, with either import."""

import functools
import statistics
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import captum.attr
import numpy as np
import shap
import timm
import torch
import transformers
from captum._utils.models.linear_model import SkLearnLinearRegression
from torch import Tensor, nn

import gpuxai.compat.captum
import gpuxai.compat.shap
from benchmarks import subjects
from benchmarks.accuracy import suite
from benchmarks.harness import Setting, Table, race
from benchmarks.peers import Array
from gpuxai.core.masker import default_batch_size
from gpuxai.maskers.image.normalisation import Normalisation
from gpuxai.maskers.image.segments import segment

_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_REVIEW = "The plot wanders and the jokes are old, but the two leads are so warm that I left the cinema smiling."
_SHAP = {"peer": shap, "gpuxai": gpuxai.compat.shap}
_CAPTUM = {"peer": captum.attr, "gpuxai": gpuxai.compat.captum}


@dataclass(frozen=True)
class Case:
    name: str
    model: Callable[[Tensor], Tensor]
    input: Tensor  # a batch of one
    baseline: Tensor
    features: Tensor  # broadcasts to the input
    samples: int
    batch_size: int  # a good one, for the peer
    rounds: int = 2
    target: int = 0
    truth: Array | None = None  # Shapley values of the target

    @property
    def n_features(self) -> int:
        return int(self.features.max()) + 1

    @torch.no_grad()
    def of_masks(self, rows: Array) -> Array:
        """The function that a user of shap writes: from rows of kept features to all outputs."""
        blocks = torch.from_numpy(rows > 0).to(self.input.device).split(self.batch_size)
        batches = (torch.where(masks[:, self.features[0]], self.input, self.baseline) for masks in blocks)
        return np.concatenate([self.model(batch).cpu().numpy() for batch in batches])

    def by_shap(self, package: Any, **options: Any) -> Array:
        explainer = package.KernelExplainer(self.of_masks, np.zeros((1, self.n_features)), **options)
        values: Array = explainer.shap_values(
            np.ones(self.n_features), nsamples=self.samples, l1_reg=False, silent=True
        )
        return values[:, self.target]

    @torch.no_grad()
    def by_captum(self, method: Any, samples: int | None = None, **options: Any) -> Tensor:
        options |= {"n_samples": samples or self.samples, "perturbations_per_eval": self.batch_size}
        values: Tensor = method.attribute(self.input, self.baseline, self.target, None, self.features, **options)
        return values


def _picture(name: str, network: nn.Module, side: int, samples: int, rounds: int, setting: Setting) -> Case:
    image = subjects.preprocess(subjects.photo("chelsea.png"), side)
    segments = segment(Normalisation.guess(image).undo(image).clamp(0, 1), "slic", 9 if setting.small else 50).segments
    model = nn.Sequential(network, nn.Softmax(1)).eval().to(setting.device)
    image, segments = image[None].to(setting.device), segments[None, None].to(setting.device)
    batch_size = default_batch_size(image.shape, setting.device)
    return Case(name, model, image, 0 * image, segments, samples, batch_size, rounds, int(model(image).argmax()))


def _resnet(setting: Setting) -> Case:
    if setting.small:
        return _picture("ResNet, tiny", timm.create_model("test_resnet"), 32, 40, 1, setting)
    network = timm.create_model("resnet18", pretrained=setting.device.type == "cpu")  # a GPU may be offline
    return _picture("ResNet-18", network, 224, 200, 2, setting)


def _distilbert(setting: Setting) -> Case:
    if setting.small or setting.device.type == "cuda":
        sizes: dict[str, Any] = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2} if setting.small else {}
        network: Any = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
        ids = torch.arange(1000, 1012 if setting.small else 1026)[None]
    else:
        network = transformers.AutoModelForSequenceClassification.from_pretrained(_DISTILBERT)
        ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(_DISTILBERT)(_REVIEW)["input_ids"]])
    network, ids = network.eval().to(setting.device), ids.to(setting.device)
    places = torch.arange(ids.shape[1], device=setting.device)[None]
    samples, rounds = (40, 1) if setting.small else (200, 2)
    mask_token = torch.full_like(ids, 103)
    return Case("DistilBERT", lambda x: network(x).logits.softmax(1), ids, mask_token, places, samples, 40, rounds)


def _mlp(setting: Setting) -> Case:
    layers = nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2), nn.Softmax(1)
    model, row = nn.Sequential(*layers).eval().to(setting.device), torch.randn(1, 30, device=setting.device)
    samples, rounds = (100, 1) if setting.small else (1000, 7)
    return Case("small MLP", model, row, 0 * row, torch.arange(30, device=row.device)[None], samples, 1000, rounds)


def _judged(setting: Setting) -> Iterator[Case]:
    """Games of the accuracy suite, whose Shapley values are known from long runs."""
    if setting.small or setting.device.type == "cuda":
        case = _picture("small CNN", subjects.small_cnn(), 32, 40, 1, Setting(setting.device, small=True))
        exact = gpuxai.explain_game(lambda masks: case.of_masks(masks.numpy()), case.n_features, budget=1 << 16)
        yield replace(case, truth=exact.values[case.target].numpy())
        return
    with np.load(suite.TRUTH) as stored:
        for subject in suite.SUITE[4:6]:
            masker = subject.masker(stored[f"{subject.name}/segments"])
            model, image = nn.Sequential(subject.network, nn.Softmax(1)).eval(), masker.planes[None]
            fill, regions = masker.fill.expand_as(image), masker.segments[None, None]
            target, truth = int(stored[f"{subject.name}/target"]), stored[f"{subject.name}/shap/values"][0]
            yield Case(subject.name, model, image, fill, regions, 500, 50, 3, target, truth)


def _timed(name: str, case: Case, work: dict[str, Callable[[], object]], setting: Setting) -> dict[str, Any]:
    if case.rounds > 2:  # these are so quick that imports would show
        race(work, 1, setting.device)
    times = race(work, case.rounds, setting.device)
    return {"": name, "samples": case.samples} | times | {"speed-up": times["peer"] / times["gpuxai"]}


def _errors(name: str, case: Case, truth: Any, work: Callable[[str, int], Any]) -> dict[str, Any]:
    def error(side: str, seed: int) -> float:
        np.random.seed(seed)  # the peers have no other seed
        torch.manual_seed(seed)
        return float(np.square(np.asarray(work(side, seed)).ravel() - truth).sum() / np.square(truth).sum())

    errors = {side: statistics.mean(error(side, seed) for seed in range(case.rounds)) for side in ("peer", "gpuxai")}
    return {"": name, "samples": case.samples} | errors | {"times lower": errors["peer"] / errors["gpuxai"]}


def front_shap(setting: Setting) -> Iterator[Table]:
    torch.manual_seed(0)
    mlp, rows = _mlp(setting), []
    data = np.random.default_rng(0).normal(size=(101, 30)).astype(np.float32)

    @torch.no_grad()
    def predict(batch: Array) -> Array:
        return mlp.model(torch.from_numpy(batch).to(setting.device)).cpu().numpy()

    def on_table(package: Any, n_rows: int) -> object:
        explainer = package.KernelExplainer(predict, data[:n_rows])
        return explainer.shap_values(data[100], nsamples=mlp.samples, l1_reg=False, silent=True)

    with warnings.catch_warnings(action="ignore"):
        for n_rows in (1, 10, 100):
            work: dict[str, Any] = {side: functools.partial(on_table, one, n_rows) for side, one in _SHAP.items()}
            rows.append(_timed(f"{mlp.name}, background of {n_rows}", mlp, work, setting))
        for case in (_resnet(setting), _distilbert(setting)):
            work = {side: functools.partial(case.by_shap, package) for side, package in _SHAP.items()}
            rows.append(_timed(case.name, case, work, setting))
        errors = [_errors(case.name, case, case.truth, functools.partial(_shap_run, case)) for case in _judged(setting)]
    yield Table("shap's KernelExplainer: seconds per explanation, with either import", rows)
    yield Table("shap's KernelExplainer on images: relative squared error of the predicted class", errors)


def _shap_run(case: Case, side: str, seed: int) -> Array:
    return case.by_shap(_SHAP[side], **({"seed": seed} if side == "gpuxai" else {}))


def _captum_run(case: Case, kind: str, side: str, seed: int) -> Tensor:
    """Without the lasso, which would make captum's error one of bias."""
    fit, options = (SkLearnLinearRegression(),) * (kind == "Lime"), {"seed": seed} if side == "gpuxai" else {}
    return case.by_captum(getattr(_CAPTUM[side], kind)(case.model, *fit, **options), return_input_shape=False)


def front_captum(setting: Setting) -> Iterator[Table]:
    torch.manual_seed(0)
    side, samples, rounds = (32, 40, 1) if setting.small else (224, 1000, 3)
    near_free = _picture("near-free model", subjects.NearFree(side), side, samples, rounds, setting)
    rows, errors = [], []
    with warnings.catch_warnings(action="ignore"):
        for case in (_mlp(setting), near_free, _resnet(setting), _distilbert(setting)):
            for kind in ("Lime", "KernelShap"):
                methods = {side: getattr(package, kind)(case.model) for side, package in _CAPTUM.items()}
                work: dict[str, Any] = {side: functools.partial(case.by_captum, one) for side, one in methods.items()}
                rows.append(_timed(f"{kind}, {case.name}", case, work, setting))
        for case in _judged(setting):
            # No truth is stored for captum's kernel. This one's own error counts against both sides.
            long_run = gpuxai.compat.captum.Lime(case.model, precision="full", seed=suite.TRUTH_SEED)
            reference = case.by_captum(long_run, 10 * case.samples, return_input_shape=False)[0].numpy()
            truths = {"KernelShap": case.truth, "Lime": reference}
            for kind, truth in truths.items():
                errors.append(_errors(f"{kind}, {case.name}", case, truth, functools.partial(_captum_run, case, kind)))
    yield Table("captum's Lime and KernelShap: seconds per explanation, with either import", rows)
    yield Table("captum's Lime and KernelShap on images: relative squared error against long runs", errors)
