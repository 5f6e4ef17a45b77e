"""Maskers as users would write them, with models and inputs to try them on."""

import torch
from torch import nn

from gpuxai import Masker


class Windows(Masker):
    """Hides runs of two samples behind zeros."""

    def __init__(self, signal):
        self.signal = signal
        self.feature_names = [f"window {index}" for index in range(len(signal) // 2)]

    def render(self, masks):
        return self.signal * masks.repeat_interleave(2, 1)


def network(n_samples=24):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(n_samples, 16), nn.Tanh(), nn.Linear(16, 3))


def signals(count=3, n_samples=24):
    return 2 * torch.randn(count, n_samples, generator=torch.Generator().manual_seed(1))


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.batches = network(), []

    def forward(self, batch):
        self.batches.append(len(batch))
        return self.network(batch)


class Items(Masker):
    """A basket, from which hidden items are removed."""

    def __init__(self, basket):
        self.feature_names = self.basket = basket

    def render(self, masks):
        return [[item for item, kept in zip(self.basket, mask, strict=True) if kept] for mask in masks.tolist()]


class Parts(Masker):
    """An input in several parts, each of which is a feature."""

    def __init__(self, parts):
        self.parts = parts
        self.feature_names = [str(index) for index in range(len(parts))]

    def render(self, masks):
        parts = self.parts.values() if isinstance(self.parts, dict) else self.parts
        return torch.tensor([float(part) for part in parts]) * masks


def total(batch):
    return batch.sum(1)
