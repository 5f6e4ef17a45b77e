"""Factories for `--model tests.models:NAME`."""

import torch
from torchvision import transforms

from gpuxai import ImageExplainer
from tests.oracles import conv_net


def pair(seed=0):
    torch.manual_seed(seed)
    return conv_net(), transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])


def explainer():
    return ImageExplainer(*pair(), segments="grid", n_segments=9, class_names=["a", "b", "c<i>", "d"])
