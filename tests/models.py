"""Factories for `--model tests.models:NAME`."""

import os
import time
from pathlib import Path

import torch
from torchvision import transforms

from gpuxai import ImageExplainer
from tests.oracles import conv_net


def pair(seed=0):
    torch.manual_seed(seed)
    return conv_net(), transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])


def explainer():
    return ImageExplainer(*pair(), segments="grid", n_segments=9, class_names=["a", "b", "c<i>", "d"])


def announced():
    """`explainer`, one image at a time, in a process that leaves its id behind. One rank stalls on its third image."""
    Path(os.environ["ANNOUNCE"], f"rank-{os.environ['RANK']}").write_text(str(os.getpid()))
    net, transform = pair()
    stalls, rows = os.environ["RANK"] == os.environ.get("STALL_RANK"), []

    def count(module, args):
        rows.append(len(args[0]))
        if stalls and sum(rows) > 1100:
            time.sleep(200)

    net.register_forward_pre_hook(count)
    return ImageExplainer(
        net, transform, segments="grid", n_segments=9, class_names=["a", "b", "c<i>", "d"], batch_size=10
    )


def sentiment(texts):
    """The log-odds of praise, in which "not" turns "good" round."""
    return [text.count("good") * (-1 if "not" in text else 2) - text.count("bad") + text.count("😍") for text in texts]


def reviewer():
    return sentiment


def loans(n_rows=120):
    """A table with every kind of column, and labels."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 70, n_rows),
            "rate": rng.normal(3, 1, n_rows).round(2),
            "town": rng.choice(["Köln", "=1+1", "a<b>c"], n_rows),
            "owner": rng.random(n_rows) < 0.4,
        }
    )
    return table, np.where((table.age > 40) & (table.town != "Köln") | (table.rate > 4), "good", "bad")


def lender():
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    encode = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["town"]), remainder="passthrough")
    return make_pipeline(encode, RandomForestClassifier(10, random_state=0)).fit(*loans())


def bert():
    """A tiny random classifier that reads 16 tokens, and its tokenizer."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *",.!"]
    words += ["the", "film", "was", "not", "good", "bad", "un", "##like", "##ly", "but", "fine"]
    core = Tokenizer(models.WordPiece({word: place for place, word in enumerate(words)}, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", mask_token="[MASK]")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=len(words), max_position_embeddings=16, initializer_range=0.5, id2label={0: "no", 1: "yes"}, **sizes
    )
    torch.manual_seed(0)
    return transformers.BertForSequenceClassification(config), tokenizer
