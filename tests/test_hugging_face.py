"""What a Hugging Face model's configuration and checkpoint say, and a dataset's names for its classes."""

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset
from torchvision import transforms

from gpuxai import ImageExplainer, TextExplainer

TEXT = "the film was not good, but fine"
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


def saved(folder, tokenizer, kind=transformers.BertForSequenceClassification, dtype=torch.float32, **settings):
    model = kind(kind.config_class(vocab_size=len(tokenizer), initializer_range=0.3, **SIZES, **settings))
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("kind", [transformers.BertForTokenClassification, transformers.BertForMultipleChoice])
def test_a_head_for_another_task_is_refused(bert, tmp_path, kind):
    saved(tmp_path, bert[1], kind, num_labels=1)
    with pytest.raises(ValueError, match=f"is a {kind.__name__}"):
        TextExplainer.from_pretrained(tmp_path)


@pytest.mark.hub
def test_a_real_tagger_is_refused():
    with pytest.raises(ValueError, match="BertForTokenClassification"):
        TextExplainer.from_pretrained("dslim/bert-base-NER")


def test_a_checkpoint_in_16_bits_is_loaded_in_32(bert, tmp_path):
    model = saved(tmp_path, bert[1], dtype=torch.bfloat16).float()
    found = TextExplainer.from_pretrained(tmp_path, device="cpu").explain(TEXT)
    assert (found.record.precision, found.stderr.max()) == ("full", 0)
    assert_close(found.values, TextExplainer(model, bert[1], output="probability").explain(TEXT).values)


@pytest.mark.parametrize("hides_model", [False, True])
@pytest.mark.parametrize("output", ["raw", "probability"])
def test_a_model_given_in_16_bits_owns_up_to_its_rounding(bert, tmp_path, hides_model, output):
    model = saved(tmp_path, bert[1], dtype=torch.bfloat16)
    found = TextExplainer((lambda **ids: model(**ids)) if hides_model else model, bert[1], output=output).explain(TEXT)
    truth = TextExplainer(model.float(), bert[1], output=output).explain(TEXT)
    assert found.record.precision == "bfloat16"
    error = (found.values - truth.values).norm()
    assert 0 < error < 1.96 * found.stderr.norm() < 20 * error


def test_an_output_function_keeps_the_class_names_only_where_they_fit(bert, tmp_path):
    model = saved(tmp_path, bert[1], id2label={0: "bad", 1: "good"})
    logits = model(**bert[1](TEXT, return_tensors="pt")).logits.detach()[0]
    one = TextExplainer.from_pretrained(tmp_path, output=lambda result: result.logits[:, 0], device="cpu").explain(TEXT)
    assert one.target_names == ("output",)
    assert_close(one.prediction, logits[:1])
    both = TextExplainer.from_pretrained(tmp_path, output=lambda result: result.logits.log_softmax(1), device="cpu")
    assert_close(both.explain(TEXT, target="good").prediction, logits.log_softmax(0)[1:])


@pytest.mark.parametrize("eos_token_id", [None, 3, [3, 4]])
def test_a_decoder_without_a_pad_token(bert, tmp_path, eos_token_id):
    """The tokenizer ends each text in token 3, so padding with that would make the model read another position."""
    assert bert[1]("")["input_ids"][-1] == 3
    kind = transformers.LlamaForSequenceClassification
    model = saved(tmp_path, bert[1], kind, pad_token_id=None, eos_token_id=eos_token_id)
    found = TextExplainer.from_pretrained(tmp_path, device="cpu").explain(TEXT)
    assert_close(found.values, TextExplainer(model, bert[1], output="probability").explain(TEXT).values)


def test_the_problem_type_says_what_the_scores_mean(bert, tmp_path):
    model = saved(tmp_path, bert[1], num_labels=3, problem_type="multi_label_classification")
    log_odds, raw = (TextExplainer(model, bert[1], output=output).explain(TEXT) for output in ("log_odds", "raw"))
    assert_close(log_odds.values, raw.values)
    subclass = type("Toxicity", (type(model),), {}).from_pretrained(tmp_path)
    for wrapped in (torch.compile(model, backend="eager"), model.forward, subclass):
        found = TextExplainer(wrapped, bert[1], output="log_odds").explain(TEXT)
        assert found.target_names == raw.target_names
        assert_close(found.values, raw.values)
    model.config.problem_type = "regression"
    with pytest.raises(ValueError, match="regressor"):
        TextExplainer(model, bert[1], output="probability").explain(TEXT)


NAMES = ["tench, Tinca tinca", "goldfish", "Siberian husky", "crane", "crane", "tabby, tabby cat"]


def explained_classes(folder, photo, folders, class_names=NAMES, wrap=lambda dataset: dataset, **options):
    for name in folders:
        (folder / name).mkdir()
        photo.resize((8, 8)).save(folder / name / "photo.png")
    dataset = torchvision.datasets.ImageFolder(folder, transforms.ToTensor(), **options)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 6))
    explainer = ImageExplainer(model, segments="grid", n_segments=4, class_names=class_names)
    return [one.targets[0] for one in explainer.explain_many(wrap(dataset), targets="label")]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: DataLoader(Subset(dataset, [0, 1, 2]), 2)])
def test_folders_are_matched_to_classes_by_name(tmp_path, photo, wrap):
    assert explained_classes(tmp_path, photo, ["Siberian_husky", "n01440764", "tabby-cat"], wrap=wrap) == [2, 0, 5]


@pytest.mark.parametrize(
    ("class_names", "expected"),
    [(None, [0, 1, 2, 3, 4, 5]), (list("uvwxyz"), [0, 1, 2, 3, 4, 5]), (list("FEDCBA"), [5, 4, 3, 2, 1, 0])],
)
def test_as_many_folders_as_classes_go_in_order_unless_their_names_differ(tmp_path, photo, class_names, expected):
    assert explained_classes(tmp_path, photo, "abcdef", class_names) == expected


def test_plurals_and_short_forms_are_matched(tmp_path, photo):
    names = ["positive", "negative", "dog", "cat", "owl", "fox"]
    folders = ["cats", "dogs", "foxes", "neg", "owls", "pos"]
    assert explained_classes(tmp_path, photo, folders, names, target_transform=torch.tensor) == [3, 2, 5, 1, 4, 0]


def test_labels_that_the_user_has_renumbered_are_indices(tmp_path, photo):
    assert explained_classes(tmp_path, photo, "ab", target_transform=lambda label: label + 4) == [4, 5]


@pytest.mark.parametrize(("folder", "class_names"), [("wolf", NAMES), ("crane", NAMES), ("goldfish", None)])
def test_a_folder_that_names_no_one_class_is_refused(tmp_path, photo, folder, class_names):
    with pytest.raises(ValueError, match=f"'{folder}' is one of 1"):
        explained_classes(tmp_path, photo, [folder], class_names)
