"""DistilBERT beside lime and shap. The reviews have no punctuation, so that all three see the same features."""

import copy
import functools
import json
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import shap
import torch
import transformers
from lime.lime_text import LimeTextExplainer

import gpuxai
from benchmarks.accuracy.report import calls_to_reach
from benchmarks.accuracy.suite import METHODS, POOLS
from benchmarks.accuracy.trials import SEEDS, Truth, long_run
from benchmarks.harness import Setting, Table, race, seconds
from benchmarks.peers import Array
from gpuxai.engine.devices import fast_dtypes

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SHORT = (
    "the story takes far too long to get going and the jokes often fall flat but the two leads are so charming "
    "that you leave the cinema with a smile"
)
LONG = (
    "we went to see this film on a wet evening with low hopes because the trailer had made it look like every other "
    "story about a family coming home for a wedding and for the first half hour those fears seemed right as the "
    "camera wandered from one dull room to the next and nobody said anything that a real person would say then the "
    "grandmother arrives and the whole thing wakes up she is funny and cruel and sad all at once and the younger "
    "actors raise their game to meet her the long dinner scene in the middle is as good as anything we have watched "
    "this year although the music keeps telling you what to feel and the ending ties up far too many threads far "
    "too neatly there is a subplot about a lost dog that should have been cut and a twist that you will guess from "
    "the poster still the coast looks lovely in the winter light and the small moments between the two sisters feel "
    "honest it is not a great film and it is certainly too long but it has a warm heart and we talked about it all "
    "the way home"
)
REVIEWS = {"30 words": SHORT, "60 words": " ".join(LONG.split()[-60:])}  # whose errors are measured
TRUTH_CALLS = 6000
Predict = Callable[[Sequence[str]], Array]


@functools.cache
def _load(device: torch.device) -> tuple[Any, Any]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    return model.eval().to(device), transformers.AutoTokenizer.from_pretrained(MODEL)


def predictor(device: torch.device, fast: bool = False) -> Predict:
    """As users write it: in batches, each padded to its longest text. If `fast`, its body may run in bfloat16."""
    model, tokenizer = _load(device)
    if fast and torch.bfloat16 in fast_dtypes(device):
        model = copy.deepcopy(model).bfloat16()
        model.classifier.float().register_forward_pre_hook(lambda layer, inputs: inputs[0].float())

    @torch.no_grad()
    def predict(texts: Sequence[str]) -> Array:
        size = 256 if device.type == "cuda" else 16
        batches = (list(texts[start : start + size]) for start in range(0, len(texts), size))
        encoded = (tokenizer(batch, padding=True, return_tensors="pt").to(device) for batch in batches)
        return torch.cat([model(**batch).logits.softmax(1) for batch in encoded]).cpu().numpy()

    return predict


def _remembered(predict: Predict) -> Predict:
    """Each text is run once, and kept on disk."""
    path = POOLS / "distilbert.jsonl"
    POOLS.mkdir(exist_ok=True)
    path.touch()
    known = dict(map(json.loads, path.read_text().splitlines()))

    def recall(texts: Sequence[str]) -> Array:
        keys = [" ".join(text.split()) for text in texts]
        new = sorted(set(keys) - set(known), key=len)
        for part in (new[start : start + 64] for start in range(0, len(new), 64)):
            pairs = list(zip(part, predict(part).tolist(), strict=True))
            known.update(pairs)
            with path.open("a") as file:
                file.write("".join(json.dumps(pair) + "\n" for pair in pairs))
        return np.array([known[key] for key in keys])

    return recall


def _game(predict: Predict, text: str) -> Callable[[Array], Array]:
    return lambda masks: predict([" ".join(np.compress(mask, text.split())) for mask in masks])[:, 1]


def _lime(predict: Predict, text: str, budget: int, seed: int = 0) -> Array:
    explainer = LimeTextExplainer(bow=False, mask_string="", feature_selection="none", random_state=seed)
    result = explainer.explain_instance(text, predict, num_samples=budget)
    return np.array([value for _, value in sorted(result.local_exp[1])])


def _shap(predict: Predict, text: str, budget: int, seed: int = 0) -> Array:
    np.random.seed(seed)
    ones = np.ones(len(text.split()))
    with warnings.catch_warnings(action="ignore"):
        explainer = shap.KernelExplainer(_game(predict, text), 0 * ones[None])
        return np.asarray(explainer.shap_values(ones, nsamples=budget - 2, l1_reg=False, silent=True))


PEERS = {"lime": _lime, "shap": _shap}


def errors(method: str, review: str, device: torch.device) -> tuple[Truth, float, dict[int, float]]:
    """The truth, the peer's error after 1,000 calls, and gpuxai's by budget."""
    text, predict = REVIEWS[review], _remembered(predictor(device, fast=True))
    options = METHODS[method](estimator="surrogate")  # the default with a tokenizer
    explain = functools.partial(gpuxai.TextExplainer(predict).explain, text, options, target=1)
    truth = long_run(explain, TRUTH_CALLS)
    least = 5 * len(text.split()) // 2
    ours = {
        budget: statistics.fmean(truth.error(explain(budget=budget, seed=seed).values[0]) for seed in SEEDS)
        for budget in sorted({max(least, budget) for budget in (96, 128, 180, 256, 360, 500, 1000)})
    }
    return truth, statistics.fmean(truth.error(PEERS[method](predict, text, 1000, seed)) for seed in SEEDS), ours


def _ours(setting: Setting) -> Callable[..., gpuxai.Explanation]:
    explainer = gpuxai.TextExplainer(*_load(setting.device), output="probability")
    explainer.explain("warm up the model", progress=False)
    return functools.partial(explainer.explain, target=1, progress=False)


def text_calls(setting: Setting) -> Iterator[Table]:
    ours, predict, rows = _ours(setting), predictor(setting.device), []
    for review, text in {"30 words": SHORT, "200 words": LONG}.items():
        budget = 500
        contenders: dict[str, Callable[[], object]] = {
            "gpuxai": functools.partial(ours, text, "lime", budget=budget),
            "lime": functools.partial(_lime, predict, text, budget),
        }
        times = race(contenders, 3 if text is SHORT else 1, setting.device)
        rows.append({"review": review, "calls": budget} | times | {"speed-up": times["lime"] / times["gpuxai"]})
    yield Table("Seconds for LIME with DistilBERT at equal calls", rows)


def text_race(setting: Setting) -> Iterator[Table]:
    ours, predict, rows = _ours(setting), predictor(setting.device), []
    for review, text in REVIEWS.items():
        for method, peer in PEERS.items():
            truth, theirs, curve = errors(method, review, setting.device)
            calls = calls_to_reach(theirs, curve)
            time = seconds(functools.partial(ours, text, method, budget=calls), setting.device)
            peer_time = seconds(functools.partial(peer, predict, text, 1000), setting.device)
            found = {"truth's error": truth.own_error, "peer's error": theirs, "calls": calls}
            found |= {f"ours at {budget:,}": curve[budget] for budget in (256, 1000)}
            times = {"s": time, "peer s": peer_time, "speed-up": peer_time / time}
            rows.append({"review": review, "method": method} | found | times)
    yield Table("Time to the error that the peer has after 1,000 calls of DistilBERT", rows)
