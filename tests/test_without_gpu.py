"""What can be known about the CUDA path on a machine without a GPU."""

import importlib.util
import os
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gpuxai import ImageExplainer, Lime, Shap, TabularExplainer, TextExplainer
from gpuxai.core.evaluator import Game
from gpuxai.core.features import Features
from gpuxai.core.masker import Format
from gpuxai.core.model import ScoreKind
from gpuxai.engine.batches import Batcher, Job, Runner
from gpuxai.engine.readout import Readout
from gpuxai.engine.replica import Replica
from gpuxai.engine.variants import Tuning, make_variant
from gpuxai.estimation import marginals, refinement
from gpuxai.estimation.distributions import CoinDistribution, ShapleyDistribution
from gpuxai.estimation.evaluated import EvaluatedSample
from gpuxai.estimation.regression import Design, Regression
from gpuxai.estimation.sampling import draw
from gpuxai.maskers.image.paint import ImageMasker
from gpuxai.methods import METHODS
from gpuxai.models import adapt
from gpuxai_kernels import render
from tests.oracles import conv_net

CUDA = torch.device("cuda", 0)
needs_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(("check", "interpret"), [("values", "1"), ("compiles", "0")])
def test_the_triton_kernel(check, interpret, pytestconfig):
    environment = os.environ | {"TRITON_INTERPRET": interpret, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "tests.kernel_checks", check]
    run = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_pytorch_takes_over_where_triton_cannot_launch(monkeypatch):
    def no_compiler(*args):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(render, "triton_renderer", no_compiler)
    with pytest.warns(UserWarning, match="C compiler"):
        assert not render._triton_runs.__wrapped__(torch.device("cpu"))


@needs_cuda_build
@pytest.mark.parametrize("distribution", [ShapleyDistribution(), CoinDistribution(0.25)])
@pytest.mark.parametrize("output", ["probability", "log_odds"])
def test_masks_forward_passes_and_the_solve_stay_on_a_fake_gpu(distribution, output, image, monkeypatch):
    """Fake tensors raise on any mixing of devices, and on any read of a value."""
    monkeypatch.setattr(render, "_triton_runs", lambda device: False)
    sample = draw(distribution, 16, 100, 0)
    segments = torch.arange(256).view(16, 16) // 16
    masker = ImageMasker(planes=image, fill=image[:, :1, :1], segments=segments, region_ids=range(16))
    masker.render(sample.masks)  # reads the segments on the host, before tensors turn fake
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        with torch.device(CUDA):
            net = conv_net().eval()
        variant = make_variant(adapt(net), CUDA, Replica(), Tuning(torch.float16, True), {net[0]: net[1]})
        job = Job(masker, sample.masks, {"values": Readout(output, ScoreKind.LOGITS, torch.tensor([0, 2]).to(CUDA))})
        outputs = torch.stack([named["values"] for named in Batcher(32).run(variant.runner(), [job, job])])
        regression = Regression(Design.of([sample, sample], distribution.constrained, CUDA))
        fit = regression.fit(outputs)
        fidelity = regression.fidelity(outputs, fit.residuals)
    assert variant.function[0].weight.dtype == torch.float16
    assert (fit.values.shape, fit.values.device, fidelity.device) == ((2, 2, 16), CUDA, CUDA)


@pytest.mark.parametrize("method", ["shap", "lime", "anchors", "delete", "mask"])
def test_rows_and_ids_are_rendered_on_the_device(method, bert):
    """A meta tensor has no values to read, and mixes with no tensor on the CPU."""
    meta, table = torch.device("meta"), torch.rand(9, 4)
    if method in ("delete", "mask"):
        explainer, one, method = TextExplainer(*bert, fill=method), "not a bad film", "shap"
    else:
        explainer, one = (
            TabularExplainer(torch.nn.Linear(4, 2), table, groups=[[0, 1]], weights=table[:, 0]),
            table[0] + 9,
        )
    masker = explainer.masker(one, METHODS[method])
    masks, keys = torch.rand(20, masker.features.count) < 0.5, torch.arange(20) % masker.features.backgrounds.count

    def forward(batch, n_rows):
        parts = list(batch.values()) if isinstance(batch, dict) else [batch]
        return torch.cat(parts, 1)[:, :2].double()

    jobs = [Job(masker, masks, {"all": torch.clone}), Job(masker, masks, {"all": torch.clone}, backgrounds=keys)]
    results = Batcher(16).run(Runner(forward, Format(meta, torch.float32)), jobs)
    assert [(named["all"].shape, named["all"].device) for named in results] == [((20, 2), meta)] * 2


class Waits(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    NAMES = ("_local_scalar_dense", "nonzero", "masked_select", "_linalg_check_errors", "equal", "_unique2")

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += func.overloadpacket.__name__ in self.NAMES
        return func(*args, **(kwargs or {}))


class Copies(TorchFunctionMode):
    """Counts the copies to the host, which on a CPU never reach the dispatcher."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.counts[func.__name__] += func.__name__ in ("cpu", "numpy", "tolist", "__array__")
        return func(*args, **(kwargs or {}))


def count_waits(work):
    counts = Counter()
    with Copies(counts), Waits(counts):
        work()
    return +counts


@pytest.mark.parametrize("method", [Shap(estimator="regression"), Lime(estimator="regression", top_k=3)])
def test_waits_do_not_grow_with_the_batches(image, method):
    # At the model's own precision, or one budget's probe might try more variants than the other's.
    options = {"segments": "grid", "n_segments": 16, "output": "probability", "precision": "full", "batch_size": 20}
    explainer = ImageExplainer(conv_net(), **options)
    few, many = (count_waits(lambda n=n: explainer.explain(image, method, budget=n)) for n in (100, 600))
    assert few["cpu"] > 0
    assert few == many


@pytest.mark.parametrize("method", [Shap(estimator="surrogate"), Lime(estimator="surrogate")])
def test_the_surrogate_never_waits(image, method, monkeypatch):
    def watched(*arguments):
        refine(*arguments)  # draws the masks and finds the neighbours, which is work for the host
        waits.append(count_waits(lambda: refine(*arguments)))
        return refine(*arguments)

    waits, refine = [], refinement.refine
    monkeypatch.setattr(refinement, "refine", watched)
    ImageExplainer(conv_net(), segments="grid", n_segments=16, output="probability").explain(image, method, budget=100)
    assert waits == [Counter()]


@needs_cuda_build
@pytest.mark.parametrize("distribution", [ShapleyDistribution(), CoinDistribution(0.25)])
def test_the_surrogate_stays_on_a_fake_gpu(distribution, monkeypatch):
    # Autograd starts a thread for each GPU that it meets, which needs a real one.
    monkeypatch.setattr(torch.autograd, "grad", lambda output, trial, slope: (trial.detach() * slope.sum(),))
    monkeypatch.setattr(torch, "enable_grad", torch.no_grad)
    sample = draw(distribution, 12, 100, 0)
    on_host = SimpleNamespace(game=SimpleNamespace(n_features=12, n_targets=2), logits=torch.empty(0, 5))
    vars(on_host).update(n_masks=100, seed=0, spread=None)
    free = marginals._FreeMasks.of(distribution, on_host, False)
    monkeypatch.setattr(marginals._FreeMasks, "of", lambda *arguments: free)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        outputs, logits = (torch.empty(1, 100, n, dtype=torch.float64, device=CUDA) for n in (2, 5))
        geometry = SimpleNamespace(neighbour_pairs=torch.tensor([[0, 1], [1, 2]]))
        features = Features(count=12, default_budget=100, geometry=geometry)
        game = Game(features=features, targets=(0, 1), ends=outputs[0, :2], spread=outputs[0, 0])
        batch = [EvaluatedSample(game, sample, outputs[0], logits[0])]
        regression = Regression(Design.of([sample], distribution.constrained, CUDA))
        fit = refinement.refine(distribution, batch, regression, regression.fit(outputs), outputs).fit
    assert (fit.values.shape, fit.values.device) == ((1, 2, 12), CUDA)


def test_the_gpu_benchmark_rehearses_on_the_cpu(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "benchmarks.gpu", "--cpu", "--out", str(tmp_path / "results.md")]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    run = subprocess.run(command, env=offline, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    results = (tmp_path / "results.md").read_text()
    assert all(row in results for row in ("torch", "captum KernelShap, tuned model", "Peak", "Tests on cpu: passed"))
