"""`explain_many` on a user's own kind of input."""

import pandas as pd
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpuxai import Explainer
from tests.own_maskers import Counted, Items, Parts, Windows, network, signals, total


def reusing_one_buffer(rows):
    buffer = torch.empty_like(rows[0])
    for row in rows:
        yield buffer.copy_(row)


LABELS = torch.tensor([2, 0, 1])


SOURCES = {
    "tensor": lambda rows: rows,
    "reused buffer": reusing_one_buffer,
    "dataset": lambda rows: TensorDataset(rows, LABELS),
    "loader": lambda rows: DataLoader(TensorDataset(rows, LABELS), batch_size=2),
}


@pytest.mark.parametrize("source", SOURCES)
def test_many_inputs_share_batches_and_get_their_own_answers(source):
    model = Counted()
    explainer = Explainer(model, Windows)
    many = list(explainer.explain_many(SOURCES[source](signals()), budget=100))
    assert max(model.batches) > 100
    for signal, found in zip(signals(), many, strict=True):
        assert_close(found.values, explainer.explain(signal, budget=100).values)


def test_labels_become_targets_and_workers_prepare():
    pairs = list(zip(signals(), LABELS, strict=True))
    many = Explainer(network(), Windows).explain_many(pairs, targets="label", budget=50, workers=1)
    assert [one.targets for one in many] == [(2,), (0,), (1,)]


@pytest.mark.parametrize("container", [list, tuple])
def test_an_input_that_is_a_sequence_is_not_split_into_an_input_and_a_label(container):
    explainer = Explainer(lambda baskets: [sum(map(len, basket)) for basket in baskets], Items)
    many = explainer.explain_many([container(["tea", "bread"]), container(["a", "bc", "def"])])
    assert [one.values[0].round().tolist() for one in many] == [[3, 5], [1, 2, 3]]


@pytest.mark.parametrize("container", [tuple, list, lambda parts: dict(enumerate(parts))])
@pytest.mark.parametrize("batch_size", [None, 2, 4])
def test_a_loader_does_not_mix_the_parts_of_different_inputs(container, batch_size):
    rows = [[1, 2], [30, 40], [5, 6]]
    loader = DataLoader([(container(map(torch.tensor, row)), 1) for row in rows], batch_size=batch_size)
    many = Explainer(total, Parts, scores="logits").explain_many(loader, targets="label")
    assert [one.values[0].round().tolist() for one in many] == rows


def test_inputs_that_cannot_be_taken_apart_are_refused():
    explainer = Explainer(total, Parts)
    with pytest.raises(ValueError, match="collate_fn"):
        explainer.explain_many(DataLoader([[1, 2]], collate_fn=torch.tensor))
    with pytest.raises(TypeError, match="one by one"):
        explainer.explain_many(pd.DataFrame([[1, 2]]))


def test_a_buffer_inside_an_input_may_be_reused():
    buffer = torch.zeros(())
    many = Explainer(total, Parts).explain_many({"x": buffer.fill_(value)} for value in (1, 2, 3))
    assert [float(one.values) for one in many] == [1, 2, 3]
