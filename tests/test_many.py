"""explain_many gives the answers of explain, lazily and in order."""

import itertools
import multiprocessing
import os
import signal

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from tqdm import tqdm

from gpuxai import ImageExplainer, Lime, Shap
from tests.oracles import Recorder, conv_net

PLAIN = Shap(estimator="regression")
IMAGES = torch.rand(7, 3, 16, 16, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([3, 1, 0, 2, 2, 1, 0])
DATASET = TensorDataset(IMAGES, LABELS)
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def explainer():
    return ImageExplainer(conv_net(), segments="grid", n_segments=12, output="probability")


def assert_same(results, expected, rtol=1e-3):
    for result, alone in zip(results, expected, strict=True):
        assert (result.targets, result.record.stop, result.n_evals) == (alone.targets, alone.record.stop, alone.n_evals)
        for name in ("values", "stderr", "base", "fidelity"):
            assert_close(getattr(result, name), getattr(alone, name), rtol=rtol, atol=rtol * alone.values.abs().max())
        assert torch.equal(result.input, alone.input)


class Stream(IterableDataset):
    def __iter__(self):
        return ({"image": image, "label": int(label)} for image, label in DATASET)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "source",
    [
        lambda: DATASET,
        lambda: iter(DATASET),
        Stream,
        lambda: DataLoader(DATASET, batch_size=3),
        lambda: DataLoader(DATASET, batch_size=None),
        lambda: DataLoader(DATASET, batch_size=2, collate_fn=list),
        lambda: DataLoader(DATASET, batch_size=2, collate_fn=lambda rows: tuple(zip(*rows, strict=True))),
        lambda: DataLoader(Stream(), batch_size=4),
    ],
)
def test_every_kind_of_source(explainer, source, workers):
    results = explainer.explain_many(source(), PLAIN, targets="label", budget=64, workers=workers)
    assert_same(results, [explainer.explain(image, PLAIN, target=label, budget=64) for image, label in DATASET])


def test_labels_are_used_only_on_request(explainer):
    assert all(r.targets == (r.predicted.target,) for r in explainer.explain_many(DATASET, PLAIN))
    assert {r.targets for r in explainer.explain_many(IMAGES, PLAIN, targets=2)} == {(2,)}
    with pytest.raises(ValueError, match="has none"):
        list(explainer.explain_many(IMAGES, targets="label"))


@pytest.mark.parametrize(
    "options",
    [{"method": "shap", "budget": 150}, {"method": Lime(top_k=3), "budget": 150}, {"method": PLAIN, "tolerance": 0.02}],
)
def test_inputs_that_differ_in_features_targets_and_size(explainer, options):
    images = [*IMAGES[:4], torch.rand(3, 20, 24)]
    segments = [
        torch.arange(i[0].numel()).view(i[0].shape) * n // i[0].numel()
        for i, n in zip(images, (16, 1, 30, 11, 14), strict=True)
    ]
    targets = [None, 1, [0, 3], 2, None]
    results = explainer.explain_many(images, targets=iter(targets), segments=segments, **options)
    assert_same(
        results,
        [
            explainer.explain(i, target=t, segments=s, **options)
            for i, t, s in zip(images, targets, segments, strict=True)
        ],
    )


def test_each_input_earns_its_own_precision(fast_bfloat16):
    explainer = ImageExplainer(conv_net(), segments="grid", n_segments=12, fill="mean")
    images = [IMAGES[0], 0.5 + IMAGES[1] / 1000, IMAGES[2]]
    results = list(explainer.explain_many(images, PLAIN))
    assert [result.record.precision for result in results] == ["bfloat16", "full", "bfloat16"]
    assert_close(results[2].values, explainer.explain(images[2], PLAIN).values, atol=1e-3, rtol=0)


def test_batches_are_filled_across_inputs():
    model = Recorder(lambda batch: batch.square().mean((1, 2, 3)))
    list(ImageExplainer(model, segments="grid", n_segments=12, batch_size=100).explain_many(IMAGES, PLAIN, budget=62))
    assert model.sizes[-5:] == [100, 100, 100, 100, 20]


@pytest.mark.parametrize("workers", [0, 1])
def test_it_is_lazy_leaves_no_worker_and_copes_with_a_reused_buffer(explainer, workers):
    def endless():
        buffer = torch.empty(3, 16, 16)
        for place in itertools.count():
            pulled.append(place)
            yield buffer.copy_(IMAGES[place % 7])

    pulled, state = [], torch.get_rng_state()
    results = explainer.explain_many(endless(), PLAIN, budget=64, workers=workers)
    assert not pulled
    assert_same(itertools.islice(results, 3), [explainer.explain(image, PLAIN, budget=64) for image in IMAGES[:3]])
    results.close()
    assert len(pulled) < 100
    assert not multiprocessing.active_children()
    assert torch.equal(state, torch.get_rng_state())


def test_inside_a_training_loop_the_model_is_the_users_between_results(explainer):
    for _ in explainer.explain_many(IMAGES, PLAIN):
        assert explainer.model.training
        explainer.model(IMAGES).sum().backward()
    assert explainer.model[0].weight.grad.any()


def broken_source():
    yield from IMAGES[:2]
    raise OSError("the disk went away")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (lambda: [*IMAGES[:2], "missing.jpg", IMAGES[3]], {}, "missing.jpg"),
        (lambda: IMAGES[:4], {"targets": [0, 1, 99, 0]}, "out of range"),
        (lambda: IMAGES[:4], {"targets": lambda: iter([0, 1])}, "targets ended after 2"),
        (broken_source, {}, "went away"),
    ],
)
def test_an_error_comes_at_its_own_place(explainer, images, options, message, workers):
    options = {name: value() if callable(value) else value for name, value in options.items()}
    results = explainer.explain_many(images(), PLAIN, workers=workers, **options)
    assert len(list(itertools.islice(results, 2))) == 2
    with pytest.raises((ValueError, OSError), match=message) as caught:
        next(results)
    assert "input 2" in caught.value.__notes__[-1]
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ("photos", {}, "gpuxai.run"),
        (IMAGES[0], {}, "one image"),
        (IMAGES, {"targets": [0]}, "1 targets for 7"),
        (IMAGES, {"method": "x"}, "method"),
    ],
)
def test_bad_calls_are_refused_at_once(explainer, images, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        explainer.explain_many(images, **options)


def test_a_dataset_is_read_in_the_main_process_unless_workers_are_asked_for(explainer, monkeypatch):
    class Readers(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return IMAGES[index], int(multiprocessing.parent_process() is not None)

    monkeypatch.setattr("gpuxai.explainers.explainer.default_workers", lambda device, n_inputs: 2)
    for workers, label in ((None, 0), (1, 1)):
        assert {r.targets for r in explainer.explain_many(Readers(), PLAIN, targets="label", workers=workers)} == {
            (label,)
        }


@pytest.mark.parametrize("wrap", [iter, list, lambda loader: tqdm(loader, disable=True)])
def test_a_wrapped_loader_is_unbatched(explainer, wrap):
    results = explainer.explain_many(wrap(DataLoader(DATASET, batch_size=3)), PLAIN, targets="label")
    assert [result.targets[0] for result in results] == LABELS.tolist()


@pytest.mark.parametrize(
    ("images", "targets", "message"),
    [
        (lambda: [list(IMAGES[:3]), list(IMAGES[3:])], None, "several inputs"),
        (lambda: TensorDataset(IMAGES, torch.eye(4, dtype=torch.long)[LABELS]), "label", "one-hot"),
        (lambda: DataLoader(DATASET, 2, shuffle=True), LABELS, "shuffles"),
        (lambda: IMAGES, dict(enumerate(LABELS)), "in the order"),
    ],
)
def test_inputs_are_never_dropped_or_paired_wrongly_in_silence(explainer, images, targets, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(explainer.explain_many(images(), PLAIN, targets=targets))


def test_the_death_of_a_worker_loses_no_input():
    def deadly(image):
        if multiprocessing.parent_process() and torch.equal(image, IMAGES[3]):
            os._exit(1)
        return image

    explainer = ImageExplainer(conv_net(), deadly, segments="grid", n_segments=4)
    with pytest.warns(UserWarning, match="worker died"):
        assert_same(list(explainer.explain_many(IMAGES, workers=1)), map(explainer.explain, IMAGES))


def test_ctrl_c_leaves_no_worker_and_the_model_as_found(image):
    model, calls = conv_net(), itertools.count()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    hook = model.register_forward_hook(
        lambda *_: signal.default_int_handler(signal.SIGINT, None) if next(calls) == 3 else None
    )
    explainer = ImageExplainer(model, segments="grid", n_segments=9, batch_size=16)
    with pytest.raises(KeyboardInterrupt):
        list(explainer.explain_many([image] * 40, workers=2))
    hook.remove()
    assert multiprocessing.active_children() == []
    assert all(part.training and not part._forward_hooks for part in model.modules())
    assert_close(dict(model.state_dict()), before)
