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
