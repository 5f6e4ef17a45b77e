"""Very long texts, long runs of one character, and special tokens that are written in a text."""

import functools
import tracemalloc

import pytest
import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers, processors
from tokenizers.models import BPE
from torch.testing import assert_close

import gpuxai
from gpuxai.maskers import Text
from gpuxai.maskers.text import words
from tests import models

HUGE = "a " * 3_000_000
RUNS = [" ", "\t\xa0", ".", "\n", "\r", "\u0301", "a", "a'", '."', "\U0001f1e9", "\U0001f1e9\u0301"]


def lengths(texts):
    return [float(len(text)) for text in texts]


class Watched:
    """A tokenizer that counts the characters that it is given."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.n_characters = 0

    def __call__(self, text, **options):
        self.n_characters += len(text)
        return self.tokenizer(text, **options)

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)


def peak_megabytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("features", ["words", "sentences"])
@pytest.mark.parametrize("unit", RUNS, ids=ascii)
def test_a_long_run_of_one_character_is_split_whole(unit, features):
    """Time in the square of these lengths would be minutes."""
    text = "a" + unit * (150_000 // len(unit)) + "b"
    pieces = [text[start:stop] for start, stop in words.find_spans(text, features)]
    assert "".join("".join(pieces).split()) == "".join(text.split())


def test_spaces_end_a_sentence_only_with_a_blank_line_and_flags_stay_whole():
    gap = " " * 100_000
    explainer = gpuxai.TextExplainer(lengths, features="sentences")
    assert explainer.explain(f"a{gap}b\n{gap}\nc{gap}").feature_names == (f"a{gap}b", "c")
    assert Text()("x" + "🇩🇪" * 99).feature_names == ("x", *["🇩🇪"] * 99)


def every_other_character(text):
    return ((start, start + 1) for start in range(0, len(text), 2))


@pytest.mark.parametrize(
    ("features", "text", "megabytes"),
    [("words", HUGE, 5), ("sentences", "A. " * 3_000_000, 5), (every_other_character, HUGE, 5), ("bag", HUGE, 50)],
    ids=["words", "sentences", "function", "bag"],
)
def test_three_million_words_are_refused_in_little_memory(features, text, megabytes):
    def refuse():
        with pytest.raises(ValueError, match=r"the limit is.*max_length"):
            gpuxai.TextExplainer(lengths, features=features).explain(text)

    assert peak_megabytes(refuse) < megabytes


def test_max_length_cuts_three_million_words_without_splitting_them():
    assert peak_megabytes(lambda: Text(max_length=3)(HUGE)) < 1
    assert gpuxai.TextExplainer(lengths, max_length=3).explain(HUGE).prediction == 5


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("gap", [0, 300_000])
def test_a_tokenizer_is_given_little_more_than_the_model_reads(side, gap):
    model, tokenizer = models.bert()
    tokenizer.truncation_side = side
    end = "the film" + " " * gap + " was not good , but unlikely fine . " * 3
    watched = Watched(tokenizer)
    text = end + HUGE + end[::-1].replace("mlif eht", "bad film")
    result = gpuxai.TextExplainer(model, watched).explain(text, "occlusion")
    assert watched.n_characters < 150_000 + 7 * gap

    short = text[:400_000] if side == "right" else text[-400_000:]
    scores = model.eval()(**tokenizer(short, truncation=True, max_length=16, return_tensors="pt")).logits
    assert_close(result.prediction[0], scores.max().detach())
    assert result.feature_names == tuple(text[start:stop] for start, stop, _ in result.input.spans)
    assert ("film" in result.feature_names[:2]) if side == "right" else (result.feature_names[-1] == "film")


def test_one_huge_word_has_the_tokens_that_it_has_as_a_whole():
    core = Tokenizer(BPE({"a": 0, "aa": 1}, [("a", "a")]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, truncation_side="left")
    assert Text(tokenizer, max_length=3)("a" * 140_001).encoding[0].tolist() == [1, 1, 0]


def test_a_tokenizer_without_a_limit_is_not_given_three_million_words():
    watched = Watched(models.bert()[1])
    with pytest.raises(ValueError, match="too many tokens"):
        Text(watched, features="sentences")(HUGE)
    assert watched.n_characters < 1_000_000


@functools.cache
def classifier(kind):
    """A tiny random model, with a tokenizer of single bytes."""
    special = ["<s>", "<pad>", "</s>", "<mask>"]
    vocabulary = {token: index for index, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if not kind.startswith("gpt2"):
        core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    pad_token = "</s>" if kind == "gpt2 that pads with its end" else "<pad>"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", pad_token=pad_token, eos_token="</s>", mask_token="<mask>"
    )
    options = {"vocab_size": 260, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": 0, "eos_token_id": 2}
    options |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "bart":
        options |= {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.5}
        options |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    elif kind == "t5":
        options |= {"decoder_start_token_id": 1, "num_decoder_layers": 1, "d_ff": 16}
    else:
        options["initializer_range"] = 0.5
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind.split()[0], **options)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval(), tokenizer


@pytest.mark.parametrize("kind", ["bart", "t5", "roberta", "gpt2", "gpt2 that pads with its end"])
@pytest.mark.parametrize("fill", ["delete", "mask"])
def test_a_special_token_in_a_text_gets_the_models_own_answers(kind, fill):
    model, tokenizer = classifier(kind)
    texts = ["so bad!", "so</s>bad!", "</s>so bad</s></s>", "so<pad>bad<pad>", "<pad>so<mask><s>bad"]
    explainer = gpuxai.TextExplainer(model, tokenizer, fill=fill)
    alone = gpuxai.TextExplainer(model, tokenizer, fill=fill, batch_size=1)
    for text, result in zip(texts, explainer.explain_many(texts, targets=0), strict=True):
        expected = model(**tokenizer(text, return_tensors="pt", return_token_type_ids=False)).logits[0, :1].detach()
        assert_close(result.prediction, expected, atol=1e-4, rtol=0)
        assert_close(result.values, alone.explain(text, target=0).values, atol=1e-4, rtol=0)
        assert "</s>" not in result.feature_names
