import pickle

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from lime.lime_text import LimeTextExplainer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch.utils.data import DataLoader

import gpuxai
from gpuxai import TextExplainer
from tests import oracles
from tests.models import sentiment


def seen_by_model(text, **options):
    seen = []
    explainer = TextExplainer(lambda texts: seen.extend(texts) or [len(one) for one in texts], **options)
    return explainer.explain(text, budget=64), seen


def test_shap_is_that_of_brute_force():
    words = ["not", "a", "good", "film", "but", "good", "fun", "😍"]

    def game(masks):
        return torch.tensor(sentiment([" ".join(np.compress(mask, words)) for mask in masks.tolist()]))

    result = TextExplainer(sentiment).explain(" ".join(words))
    assert result.feature_names == tuple(words)
    torch.testing.assert_close(result.values[0], oracles.shapley(game, len(words)))


@pytest.mark.parametrize("features", ["words", "bag"])
def test_lime_is_what_the_lime_package_converges_to(features):
    def predict(texts):
        return torch.tensor(sentiment(texts)).double().sigmoid()[:, None].numpy()

    text = "not a good film and bad but good"
    peer = LimeTextExplainer(bow=features == "bag", feature_selection="none", random_state=0)
    theirs = dict(peer.explain_instance(text, predict, labels=[0], num_samples=30_000).local_exp[0])
    ours = TextExplainer(predict, features=features).explain(text, "lime")
    np.testing.assert_allclose(ours.values[0], [theirs[i] for i in range(len(theirs))], atol=0.012)


def test_sampled_lime_is_within_its_error_bars_of_the_exact():
    explainer, text = TextExplainer(sentiment), "it is not a good film , and bad in parts too 😍"
    exact, sampled = explainer.explain(text, "lime", budget=1 << 13), explainer.explain(text, "lime", budget=600)
    assert exact.record.stop == "enumerated"
    assert 0.3 < ((sampled.values - exact.values) / sampled.stderr).square().mean().sqrt() < 1.7


@given(st.text(min_size=1, max_size=12).map(lambda text: text + "x"), st.sampled_from(["words", "sentences", "bag"]))
def test_with_nothing_hidden_the_model_gets_the_text_itself(text, features):
    result, seen = seen_by_model(text, features=features)
    assert seen[0] == text
    assert all(text[start:stop] == result.feature_names[feature] for start, stop, feature in result.input.spans)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("ok 好😡", ("ok", "好", "😡")),
        ("电影很好。", tuple("电影很好。")),
        ("यह फ़िल्म अच्छी है।", ("यह", "फ़िल्म", "अच्छी", "है", "।")),
        ("don't 👨‍👩‍👧 3.5!\r\n", ("don't", "👨‍👩‍👧", "3.5", "!")),
        ("bank on the bank", ("bank", "on", "the", "bank")),
    ],
)
def test_words_follow_unicode(text, names):
    assert seen_by_model(text)[0].feature_names == names


def test_sentences_bags_and_masks():
    result, _ = seen_by_model('It cost 3.5, e.g. less. "Why?" 好。坏\n\nEnd', features="sentences")
    assert result.feature_names == ("It cost 3.5, e.g. less.", '"Why?"', "好。", "坏", "End")
    assert set(seen_by_model("a b a", features="bag")[1]) == {"a b a", "a a", "b", ""}
    assert set(seen_by_model("a b", fill="mask", mask_token="_")[1]) == {"a b", "a _", "_ b", "_ _"}


def test_deleting_leaves_no_double_space_and_joins_no_words():
    assert set(seen_by_model("a,b\nc")[1]) >= {"a b\nc", "a\nc", "b\nc"}
    assert not any("  " in text or text.startswith(" ") or "ab" in text for text in seen_by_model("a, b c d")[1])
    assert "好坏" in seen_by_model("好，坏")[1]  # noqa: RUF001


@pytest.mark.parametrize("method", ["shap", "lime", "banzhaf", "partition", "occlusion"])
def test_one_word_gets_the_whole_effect_and_an_emoji_its_credit(method):
    explainer = TextExplainer(sentiment)
    assert explainer.explain("good", method).values.item() == pytest.approx(2, abs=1e-4)
    assert explainer.explain("what a film 😍", method).top(1)[0].name == "😍"


@pytest.mark.parametrize(
    ("text", "cause"), [("", "empty"), (" \n", "empty"), (["a"], "explain_many"), (None, "string")]
)
def test_bad_texts(text, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        TextExplainer(sentiment).explain(text)


@pytest.mark.parametrize("fill", ["delete", "mask"])
def test_masking_ids_equals_tokenising_every_text(bert, fill):
    model, tokenizer = bert

    def predict(texts):
        return model.eval()(**tokenizer(texts, padding=True, return_tensors="pt")).logits

    text, token = "the film was unlikely , not bad", "[MASK]" if fill == "mask" else None
    text = text.replace("unlikely", "fine") if token else text  # one mask token stands for each of a word's tokens
    expected = TextExplainer(predict, fill=fill, mask_token=token).explain(text, target=1)
    result = TextExplainer(model.train(), tokenizer, fill=fill).explain(text, target="yes")
    assert model.training
    assert result.feature_names == expected.feature_names
    torch.testing.assert_close(result.values, expected.values, atol=1e-4, rtol=0)


def test_tokens_as_features(bert):
    assert TextExplainer(*bert, features="tokens").explain("unlikely !").feature_names == ("un", "like", "ly", "!")


def test_a_long_text_is_cut_once_and_marked(bert):
    read = "the film was fine , " * 2 + "but not the un"
    result = TextExplainer(*bert).explain(read + "likely good", budget=100)
    assert result.input.read == (0, len(read))
    assert torch.equal(result.values, TextExplainer(*bert).explain(read, budget=100).values)
    assert "11 of 65 characters unread" in repr(result)
    assert "likely good</s>" in result.to_html()
    assert set(seen_by_model("a b good", max_length=2)[1]) == {"a b", "a", "b", ""}


def test_many_texts_equal_single_ones(bert):
    explainer = pickle.loads(pickle.dumps(TextExplainer(*bert, output="probability")))
    data = [("the film was not good , but fine .", 1), ("bad !", 0), ("not bad , not good , but the film", 1)]
    results = explainer.explain_many(DataLoader(data, batch_size=2), targets="label", budget=100)
    for (text, label), result in zip(data, results, strict=True):
        torch.testing.assert_close(
            result.values, explainer.explain(text, target=label, budget=100).values, atol=2e-3, rtol=0
        )


def test_a_scikit_learn_pipeline_names_its_classes():
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(["good film", "bad film"], ["pos", "neg"])
    result = TextExplainer(model).explain("the film is good")
    assert (result.target_names, result.output, result.top(1)[0].name) == (("pos",), "probability", "good")


def test_views_keep_text_as_text_and_saving_keeps_all(tmp_path):
    result = TextExplainer(sentiment, features="sentences", class_names=["<b>"]).explain("a<b>c $x$ \x1b[2J good. Bad")
    assert "<b>c" not in result.to_html()
    assert "a&lt;b&gt;c" in result._repr_html_()
    assert "\x1b[2J" not in result.highlight()
    assert "48;2;214;96;77m" in result.highlight()
    result.plot(path=tmp_path / "bars.png")
    result.save(tmp_path / "one")
    assert gpuxai.load(tmp_path / "one").input == result.input


@pytest.mark.hub
def test_distilbert():
    explainer = TextExplainer.from_pretrained("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    result = explainer.explain("The film was dreadful.")
    assert (result.target_names, result.output, result.top(1)[0].name) == (("NEGATIVE",), "probability", "dreadful")


def test_a_mask_token_joins_no_word():
    assert set(seen_by_model("good.", fill="mask", mask_token="X")[1]) == {"good.", "good X", "X.", "X X"}


def test_a_function_of_the_output_never_reads_padding(bert):
    def last(returned):
        return returned.last_hidden_state[:, -1, 0]

    results = [TextExplainer(bert[0].bert, bert[1], output=last, batch_size=n).explain("not bad film") for n in (1, 8)]
    torch.testing.assert_close(results[0].values, results[1].values)
    assert results[0].output == "last"


@pytest.mark.parametrize("function", [None, "sigmoid", "none"])
def test_a_pipeline_is_explained_as_it_scores(bert, function):
    pipeline = transformers.pipeline(
        "text-classification", bert[0].eval(), tokenizer=bert[1], function_to_apply=function
    )
    result, (scored,) = TextExplainer(pipeline).explain("not bad"), pipeline("not bad")
    assert (result.target_names[0], result.prediction.item()) == (
        scored["label"],
        pytest.approx(scored["score"], abs=1e-5),
    )


def test_lime_refuses_a_budget_that_would_give_a_long_text_noise():
    with pytest.raises(ValueError, match="the least is 100"):
        TextExplainer(sentiment).explain("good " * 40, "lime", budget=82)
