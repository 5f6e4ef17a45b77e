"""The engine's promises about memory, precision, repeatability and the user's model."""

import copy
import gc
import pickle

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from gpuxai import ImageExplainer, Shap
from gpuxai.core.masker import Format
from gpuxai.engine.folding import FoldFinder
from gpuxai.engine.replica import Replica
from tests import oracles
from tests.oracles import Recorder, conv_net, relative_squared_error

PLAIN = Shap(estimator="regression")
CPU = torch.device("cpu")


def explain(model, image, n_segments=16, budget=200, **options):
    return ImageExplainer(model, segments="grid", n_segments=n_segments, **options).explain(
        image, PLAIN, target=0, budget=budget
    )


def test_a_model_in_training_gets_the_eval_answer_and_is_left_as_found(image, fast_bfloat16):
    model = conv_net()
    model[4].eval()
    state, flags = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    explain(model, image)
    result = explain(model, image, n_segments=9, budget=None, fill="mean")
    assert [module.training for module in model.modules()] == flags
    assert_close(model.state_dict(), state, atol=0, rtol=0, check_stride=True)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert model[0].bias is None
    expected = oracles.shapley(oracles.image_game(model.eval(), image, result.segments, 0), 9)
    assert_close(result.values[0], expected.float(), atol=1e-6, rtol=0)
    assert result.record.precision == "full"


def test_an_interrupt_leaves_the_model_as_found(image):
    def interrupt(module, args):
        if len(args[0]) > 20:
            raise KeyboardInterrupt

    model = conv_net()
    model.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        explain(model, image)
    assert all(module.training for module in model.modules())
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("precision", ["full", "bfloat16"])
def test_changes_to_the_model_between_calls_are_seen(image, precision):
    model = conv_net()
    explainer = ImageExplainer(model, segments="grid", n_segments=16, precision=precision)
    before = explainer.explain(image, PLAIN, target=0)
    model(torch.rand(4, 3, 16, 16)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.05, fused=True).step()
    model[5] = nn.Tanh()
    after = explainer.explain(image, PLAIN, target=0)
    assert relative_squared_error(before.values, after.values) > 0.01
    assert torch.equal(after.values, explain(copy.deepcopy(model), image, budget=None, precision=precision).values)


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_the_batch_size_changes_nothing(image, batch_size):
    model = conv_net()
    assert_close(explain(model, image, batch_size=batch_size).values, explain(model, image).values)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_change_nothing(image, mode):
    explainer = ImageExplainer(conv_net(), segments="grid", n_segments=16)
    with mode():
        inside = explainer.explain(image, budget=100)
    assert torch.equal(inside.values, explainer.explain(image, budget=100).values)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate")])
def test_running_out_of_memory_halves_the_batch(image, error):
    def cramped(batch, room=3):
        if len(batch) > room:
            raise error
        return net(batch)

    net = conv_net().eval()
    assert_close(explain(cramped, image).values, explain(net.forward, image).values)
    with pytest.raises(MemoryError, match="batch of one"):
        explain(lambda batch: cramped(batch, 0), image)


def test_calls_are_counted_and_probes_are_few(image, monkeypatch):
    monkeypatch.setattr("gpuxai.engine.precision.fast_dtypes", lambda device: [torch.float16, torch.bfloat16])
    weights = torch.randn(768, 2)
    for budget in (34, 64, 200, 3000):  # each faster precision is tried in vain
        model = Recorder(lambda batch: batch.flatten(1) @ weights * 1e-3 + 1000)
        result = explain(model, image, budget=budget, batch_size=50)
        assert budget <= result.n_evals == sum(model.sizes) <= 1.05 * budget + 40
        assert max(model.sizes) <= 50


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: lambda batch: net(batch)])
def test_fast_precision_is_used_and_its_error_counted(image, fast_bfloat16, wrap):
    net = conv_net().eval()
    fast, full = explain(wrap(net), image), explain(net, image, precision="full")
    assert (fast.record.precision, full.record.precision) == ("bfloat16", "full")
    assert 0 < relative_squared_error(fast.values, full.values) < 0.01
    assert_close((fast.prediction, fast.base), (full.prediction, full.base))
    assert (fast.stderr >= fast.record.precision_error * fast.values.square().mean().sqrt()).all()
    tight = ImageExplainer(wrap(net), segments="grid").explain(image, PLAIN, tolerance=1e-4)
    assert tight.record.precision == "full"


def test_fast_precision_is_declined_for_outputs_that_barely_vary(image, fast_bfloat16):
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 1))
    nn.init.constant_(model[1].weight, 0.01 / 384)
    nn.init.constant_(model[1].bias, 1000)
    result = explain(model, image, fill=0.0, budget=2000)
    expected = torch.bincount(result.segments.flatten(), image.sum(0).flatten()) * 0.01 / 384
    assert result.record.precision == "full"
    assert_close(result.values[0], expected.float(), atol=3e-5, rtol=0)


class Fussy(nn.Module):
    """Fails in 16 bits, and in the channels-last layout."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Conv2d(2, 2, 1)), torch.randn(392, 2)

    def forward(self, batch):
        return self.conv(batch).view(len(batch), -1) @ self.head


def test_a_model_that_cannot_be_tuned_runs_as_given(image, fast_bfloat16):
    model = Fussy()
    result = explain(model, image, budget=2**16, n_segments=9, fill="mean")
    assert_close(result.values[0], oracles.shapley(oracles.image_game(model, image, result.segments, 0), 9).float())
    assert explain(model, image).record.precision == "full"
    with pytest.raises(ValueError, match="precision='auto'"):
        explain(model, image, precision="bfloat16")


def test_masks_that_overflow_16_bits_are_run_again(image, fast_bfloat16):
    def overflow(module, args, scores):
        return (
            scores.index_fill(0, torch.tensor(30), torch.inf) if len(scores) > 30 and scores.itemsize == 2 else scores
        )

    model = conv_net()
    expected = explain(model, image)
    model.register_forward_hook(overflow)
    result = explain(model, image)
    assert result.n_evals == expected.n_evals + 1
    assert relative_squared_error(result.values, expected.values) < 1e-3


@pytest.mark.parametrize("layer", [nn.Dropout(0.3), nn.BatchNorm2d(3)])
def test_a_callable_that_hides_a_training_module_is_refused(image, layer):
    head = nn.Sequential(nn.Flatten(), nn.Linear(768, 5))
    with pytest.raises(ValueError, match=r"\.eval\(\)"):
        explain(lambda batch: head(layer(batch)), image)


def test_a_model_may_reuse_its_output_and_write_to_its_input(image):
    buffer = torch.empty(1000, 1)

    def model(batch):
        return torch.sum(batch.mul_(2).flatten(1), 1, keepdim=True, out=buffer[: len(batch)])

    assert_close(explain(model, image, batch_size=3).values, explain(lambda x: (2 * x).flatten(1).sum(1), image).values)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert", [torch.jit.script, nn.Module.double, nn.DataParallel, lambda net: torch.compile(net, backend="eager")]
)
def test_wrapped_and_converted_modules_give_the_same_answer(image, convert):
    net = conv_net()
    expected = explain(net, image, precision="full").values
    assert_close(explain(convert(net), image, precision="full").values.float(), expected)


class Shortcut(nn.Module):
    """The first convolution's result bypasses its batch norm too, and one batch norm serves two convolutions."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(3))

    def forward(self, x):
        x = self.convs[0](x)
        x = x + self.norms[0](x)
        x = self.norms[1](self.convs[1](x)) + self.norms[1](self.convs[2](x))
        return self.norms[2](self.convs[3](x)).mean((2, 3))


@pytest.mark.parametrize(
    ("make", "n_folds"),
    [(Shortcut, 1), (lambda: timm.create_model("resnet10t"), 14), (lambda: timm.create_model("test_efficientnet"), 13)],
)
@torch.no_grad()
def test_folding_is_exact_and_within_the_memory_of_a_16_bit_copy(make, n_folds):
    model, batch = oracles.roughen(make()).eval(), torch.randn(2, 3, 32, 32)
    with FoldFinder(model) as finder:
        expected = model(batch)
    assert len(finder.folds()) == n_folds
    assert_close(
        Replica().build(model, Format(CPU, torch.float32, True), finder.folds())(batch), expected, rtol=1e-3, atol=1e-3
    )
    shared = {p.data_ptr() for p in model.parameters()}
    stand_in = Replica().build(model, Format(CPU, None, True), finder.folds())
    extra = sum(p.nbytes for p in stand_in.parameters() if p.data_ptr() not in shared and p.ndim > 1)
    assert 0 < extra <= sum(p.nbytes for p in model.parameters()) / 2


def test_compile_builds_one_graph_and_sees_new_weights(image):
    model = conv_net()
    explainer = ImageExplainer(model, segments="grid", n_segments=16, compile=True, batch_size=32, precision="full")
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    for budget in (200, 90):
        expected = explain(model, image, budget=budget, precision="full")
        assert_close(explainer.explain(image, PLAIN, target=0, budget=budget).values, expected.values)
        nn.init.normal_(model[0].weight, std=0.2)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_an_explainer_pickles_after_use(image):
    explainer = ImageExplainer(conv_net(), n_segments=12)
    first = explainer.explain(image, budget=100)
    assert torch.equal(pickle.loads(pickle.dumps(explainer)).explain(image, budget=100).values, first.values)


def test_many_calls_keep_no_tensors(image):
    def live_tensors():
        gc.collect()
        return sum(type(thing) in (torch.Tensor, nn.Parameter) for thing in gc.get_objects())

    explainer = ImageExplainer(conv_net(), segments="grid", n_segments=9)
    explainer.explain(image, PLAIN, budget=64)
    before = live_tensors()
    for _ in range(200):
        explainer.explain(image, PLAIN, budget=64)
    assert live_tensors() <= before


def test_an_outlying_hidden_input_does_not_excuse_coarse_arithmetic(image, fast_bfloat16):
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 2), nn.Softmax(1))
    model[1].weight.data[0] += 0.06
    assert ImageExplainer(model, fill=0.0, n_segments=16).explain(image, "lime", target=0).record.precision == "full"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_frozen_and_exported_models(image):
    net = conv_net().eval()
    exported = torch.export.export(net, (torch.rand(4, 3, 16, 16),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for model in (exported.module(), torch.jit.freeze(torch.jit.script(net))):
        assert_close(explain(model, image, precision="full").values, explain(net, image, precision="full").values)
