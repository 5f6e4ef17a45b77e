"""The captum front end, run beside captum itself."""

import itertools
import warnings

import captum.attr as peer
import pytest
import torch
from captum._utils.models.linear_model import SkLearnLasso, SkLearnLinearRegression, SkLearnRidge
from captum.attr._core.lime import get_exp_kernel_similarity_function
from captum.metrics import infidelity, sensitivity_max
from matplotlib import pyplot
from torch import nn
from torch.testing import assert_close

from gpuxai.compat import captum as ours
from gpuxai.estimation import refinement

pytestmark = pytest.mark.filterwarnings("ignore:You are providing multiple inputs", "ignore:Minimum element")


def mlp(n_inputs, n_outputs=3):
    return nn.Sequential(nn.Linear(n_inputs, 8), nn.Tanh(), nn.Linear(8, n_outputs)).eval()


def every_mask(inputs, num_interp_features, **_):
    for mask in itertools.product((0, 1), repeat=num_interp_features):
        yield torch.tensor([mask])


@torch.no_grad()
def exact_lime(function, n_features, *args, fit=None, kernel=None, **options):
    lime = peer.Lime(function, fit or SkLearnLinearRegression(), kernel, every_mask)
    return lime.attribute(*args, n_samples=1 << n_features, **options)


def close(one, other):
    assert_close(one, other, atol=2e-5, rtol=1e-4)


def error(values, truth):
    return float((values - truth).square().sum() / truth.square().sum())


def grid(side, cells):
    line = torch.arange(side) * cells // side
    return (line[:, None] * cells + line)[None, None]


@pytest.mark.parametrize("kernel", [None, ("cosine", 0.3), ("euclidean", 2.0)])
@pytest.mark.parametrize("baselines", [None, 0.5, torch.tensor([[1.0, -1, 0, 2, 0.3]])])
def test_lime_is_captums_own_fit_on_every_mask(kernel, baselines):
    model, rows, kernel = mlp(5), torch.randn(2, 5), kernel and get_exp_kernel_similarity_function(*kernel)
    found = ours.Lime(model, similarity_func=kernel).attribute(rows, baselines, 1)
    close(found, exact_lime(model, 5, rows, baselines, 1, kernel=kernel))


def test_an_explicit_lasso_is_honoured():
    model, row = mlp(6), 2 * torch.randn(1, 6)
    found = ours.Lime(model, SkLearnLasso(alpha=0.02)).attribute(row, target=0)
    assert 0 < found.count_nonzero() < 6
    close(found, exact_lime(model, 6, row, target=0, fit=SkLearnLasso(alpha=0.02)))


@pytest.mark.parametrize(
    ("shape", "target"),
    [
        ((6,), 2),
        ((6,), -1),
        ((6,), torch.tensor(4)),
        ((6,), [0, 5, 2]),
        ((6,), torch.tensor([3, 1, 1])),
        ((2, 3), (1, 2)),
        ((2, 3), [(0, 1), (1, 2), (0, 1)]),
    ],
)
def test_every_form_of_target(shape, target):
    model, rows = nn.Sequential(mlp(3, 6), nn.Unflatten(1, shape)), torch.randn(3, 3)
    close(
        ours.KernelShap(model).attribute(rows, target=target), peer.ShapleyValues(model).attribute(rows, target=target)
    )


@pytest.mark.parametrize("return_input_shape", [True, False])
def test_tuples_with_masks_baselines_and_further_arguments(return_input_shape):
    words, head = nn.Embedding(9, 2), mlp(10, 1)

    def forward(ids, numbers, scale, power):
        return head(torch.cat([words(ids).flatten(1), numbers.flatten(1) ** power], 1) * scale)

    inputs = torch.tensor([[4, 7, 2], [8, 1, 3]]), torch.randn(2, 2, 2)
    options = {
        "baselines": (0, torch.randn(2, 2, 2)),
        "additional_forward_args": (torch.tensor([[1.0], [-2.0]]), 2),
        "feature_mask": (torch.tensor([[1, 1, 2], [1, 2, 3]]), torch.tensor([[[3], [4]]])),
        "return_input_shape": return_input_shape,
    }
    close(ours.Lime(forward).attribute(inputs, **options), exact_lime(forward, 4, inputs, **options))
    with torch.no_grad():
        theirs = peer.KernelShap(forward).attribute(inputs, n_samples=1500, perturbations_per_eval=500, **options)
    assert_close(ours.KernelShap(forward).attribute(inputs, **options), theirs, atol=0.03, rtol=0)


def test_kernel_shap_gives_the_shapley_values():
    model, rows, mask = mlp(6), torch.randn(2, 6), torch.tensor([[0, 1, 1, 2, 3, 3]])
    exact = peer.ShapleyValues(model).attribute(rows, 0.2, [2, 0], feature_mask=mask)
    close(ours.KernelShap(model).attribute(rows, 0.2, [2, 0], feature_mask=mask), exact)


def test_one_number_for_a_whole_batch():
    model, rows = mlp(4), torch.randn(5, 4)

    def loss(batch, labels, reduction):
        return nn.functional.cross_entropy(model(batch), labels, reduction=reduction).item()

    options = {"additional_forward_args": (torch.tensor([0, 1, 2, 1, 0]), "sum")}
    close(ours.Lime(loss).attribute(rows, **options), exact_lime(loss, 4, rows, **options))


def test_a_function_that_takes_one_text_at_a_time():
    bag, ids = nn.EmbeddingBag(20, 3), torch.tensor([[3, 9, 4, 15]])

    def forward(text):
        return bag(text[0], torch.tensor([0]))

    close(ours.Lime(forward).attribute(ids, target=1), exact_lime(forward, 4, ids, target=1))


def test_perturbations_per_eval_bounds_the_batch():
    sizes = []
    ours.KernelShap(lambda x: sizes.append(len(x)) or x.prod(1)).attribute(torch.rand(2, 6), perturbations_per_eval=5)
    assert max(sizes) == 5


def test_n_samples_bounds_the_rows():
    sizes = []
    ours.Lime(lambda x: sizes.append(len(x)) or x.prod(1)).attribute(torch.rand(1, 12), n_samples=300)
    assert 297 <= sum(sizes) <= 300


@pytest.fixture
def cnn():
    layers = nn.Conv2d(3, 6, 4, 4), nn.ReLU(), nn.Conv2d(6, 6, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(54, 4)
    model = nn.Sequential(*layers, nn.Softmax(1)).eval()
    model[-2].weight.data *= 40
    return model


def test_an_image_with_regions(cnn):
    image, mask = torch.randn(1, 3, 32, 32), grid(32, 2)
    for shape in (mask, mask[0, 0], mask.expand(1, 3, -1, -1), torch.arange(3).view(1, 3, 1, 1)):
        found = ours.Lime(cnn).attribute(image, target=2, feature_mask=shape)
        close(found, exact_lime(cnn, int(shape.max()) + 1, image, target=2, feature_mask=shape))
    picture = found[0].permute(1, 2, 0).numpy()
    _, axes = ours.visualization.visualize_image_attr(picture, sign="all", use_pyplot=False)
    assert axes.images[0].get_array().shape == (32, 32)
    pyplot.close("all")


@pytest.mark.parametrize("kind", ["Lime", "KernelShap"])
def test_sampled_images_have_less_error_than_captums(cnn, kind, monkeypatch):
    monkeypatch.setattr("gpuxai.compat.captum.attribution.SURROGATE_WORK", 1)
    monkeypatch.setattr("gpuxai.engine.cost.CHEAP", 0)
    image = torch.randn(1, 3, 32, 32)
    options = {"target": int(cnn(image).argmax()), "feature_mask": grid(32, 3), "return_input_shape": False}
    fit = (SkLearnLinearRegression(),) * (kind == "Lime")
    truth = getattr(ours, kind)(cnn).attribute(image, n_samples=512, **options)
    errors = [0, 0]
    for seed in range(3):
        pair = getattr(ours, kind)(cnn, seed=seed, precision="full"), getattr(peer, kind)(cnn, *fit)
        for place, method in enumerate(pair):
            errors[place] += error(method.attribute(image, n_samples=150, perturbations_per_eval=50, **options), truth)
    assert 0 < 2.5 * errors[0] < errors[1]


@pytest.mark.parametrize(("width", "costly"), [(4, False), (128, True)])
def test_only_a_costly_model_gets_the_surrogate(width, costly, monkeypatch):
    calls, refine = [], refinement.refine
    monkeypatch.setattr(refinement, "refine", lambda *args: calls.append(1) or refine(*args))
    model = nn.Sequential(nn.Conv2d(3, width, 1), nn.Conv2d(width, width, 3), nn.AdaptiveMaxPool2d(1))
    ours.Lime(model).attribute(torch.randn(1, 3, 16, 16), target=0, feature_mask=grid(16, 3), n_samples=20)
    assert bool(calls) == costly


@pytest.mark.usefixtures("fast_bfloat16")
def test_16_bits_reach_every_argument():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 1, 8)

        def forward(self, image, shift):
            seen.add((image.dtype, shift.dtype))
            return self.second(self.first(image + shift)).flatten(1)

    seen, model, image = set(), Scaled(), torch.randn(1, 3, 8, 8)
    options = {"feature_mask": grid(8, 4), "additional_forward_args": torch.rand(1, 3, 1, 1)}
    fast = ours.KernelShap(model).attribute(image, **options)
    assert (torch.bfloat16, torch.bfloat16) in seen
    assert error(fast, ours.KernelShap(model, precision="full").attribute(image, **options)) < 1e-3


def test_inside_captums_metrics_and_noise_tunnel():
    model, rows = nn.Linear(4, 2), torch.randn(3, 4)
    shap = ours.KernelShap(model)
    found = shap.attribute(rows, target=1)
    assert infidelity(model, lambda x: (torch.ones_like(x), 0 * x), rows, found, target=1).max() < 1e-10
    assert sensitivity_max(shap.attribute, rows, target=1, n_perturb_samples=2).max() < 0.2
    close(peer.NoiseTunnel(shap).attribute(rows, nt_samples=2, stdevs=0.0, target=1), found)


@pytest.mark.parametrize("kind", [ours.Lime, ours.KernelShap])
def test_defaults_are_right(kind):
    state = torch.get_rng_state()
    close(kind(lambda x: x.mean(1)).attribute(torch.ones(1, 50)), torch.full((1, 50), 0.02))
    assert torch.equal(state, torch.get_rng_state())
    mask, row = torch.tensor([[10, 20, 30, 40]]), torch.tensor([[1.0, 0, 2, 3]])
    close(kind(lambda x: x[:, 3]).attribute(row, feature_mask=mask), torch.tensor([[0, 0, 0, 3.0]]))
    close(kind(lambda x: x.prod(1)).attribute(row[:, 2:], feature_mask=torch.tensor(0)), torch.full((1, 2), 6.0))


def test_a_model_in_training_is_explained_in_eval_mode_and_left_as_found():
    model, rows = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), mlp(4)), torch.randn(2, 4)
    found = [ours.KernelShap(function).attribute(rows, target=0) for function in (model, model.forward)]
    assert [part.training for part in model] == [True, True, False]
    assert model[0].num_batches_tracked == 0
    for values in found:
        close(values, peer.ShapleyValues(model.eval()).attribute(rows, target=0))


@pytest.mark.parametrize(
    ("built", "called", "message"),
    [
        ({"perturb_func": every_mask}, {}, "perturb_func"),
        ({"similarity_func": lambda *_, **__: 1.0}, {}, "similarity_func"),
        ({"interpretable_model": SkLearnRidge()}, {}, "interpretable_model"),
        ({"interpretable_model": SkLearnLinearRegression(fit_intercept=False)}, {}, "fit_intercept"),
        ({"similarity_func": get_exp_kernel_similarity_function("euclidean", 0.01)}, {}, "kernel_width"),
        ({}, {"n_samples": 25}, "n_samples=25 .* the least is 42"),
        ({}, {"target": None}, "Give a target"),
        ({}, {"target": 3}, "out of range"),
        ({}, {"target": [0, 1, 2]}, "target has 3"),
        ({}, {"feature_mask": torch.arange(3)}, "feature_mask"),
        ({}, {"baselines": (0, 0)}, "baselines"),
        ({}, {"n_steps": 5}, "n_steps"),
    ],
)
def test_unsupported_options_are_named(built, called, message):
    with warnings.catch_warnings(action="ignore"), pytest.raises((ValueError, TypeError), match=message):
        ours.Lime(mlp(20), **built).attribute(torch.randn(2, 20), **({"target": 0} | called))


@pytest.mark.parametrize("place", range(4))
def test_a_function_whose_rows_affect_each_other_gets_one_at_a_time(place):
    model, row = mlp(4), torch.tensor([[4.0, 1, 2, 1]]).roll(place)

    def scaled(rows):
        return model(rows / (rows.max() + 1))

    close(ours.KernelShap(scaled).attribute(row, target=0), peer.ShapleyValues(scaled).attribute(row, target=0))
