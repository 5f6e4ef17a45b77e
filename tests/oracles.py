"""Slow restatements of the definitions, and small games and models to try them on."""

import itertools
import math

import torch
from torch import nn


def all_masks(n):
    return torch.tensor(list(itertools.product([False, True], repeat=n)))


def mask_index(masks):
    return (masks.long() * 2 ** torch.arange(masks.shape[1] - 1, -1, -1)).sum(1)


def shapley(game, n):
    """Each feature's marginal contributions, weighted by the orders in which they occur."""
    masks = all_masks(n)
    outputs = game(masks).double()
    weight = torch.tensor([1 / (n * math.comb(n - 1, k)) for k in range(n)], dtype=torch.float64)
    values = []
    for feature in range(n):
        without = ~masks[:, feature]
        values.append(weight[masks[without].sum(1)] @ (outputs[~without] - outputs[without]))
    return torch.stack(values)


def lime_weights(masks, width=0.25):
    distance = 1 - masks.double().mean(1).sqrt()
    return torch.exp(-(distance**2) / (2 * width**2))


def weighted_fit(masks, outputs, weights):
    """The slopes and intercept of a weighted least-squares fit."""
    design = torch.cat([masks.double(), torch.ones(len(masks), 1)], 1) * weights.sqrt()[:, None]
    solution = torch.linalg.lstsq(design, outputs.double() * weights.sqrt(), driver="gelsd").solution
    return solution[:-1], solution[-1]


def lime_limit(game, n, width=0.25):
    masks = all_masks(n)
    return weighted_fit(masks, game(masks), lime_weights(masks, width))


def table_game(n, seed):
    """Independent random outputs for every mask."""
    table = torch.randn(2**n, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return lambda masks: table[mask_index(masks)]


def classifier_game(n, seed=0):
    """A probability whose log-odds has main effects and interactions between neighbours."""
    generator = torch.Generator().manual_seed(seed)
    main, pair = torch.randn(2, n, dtype=torch.float64, generator=generator)
    main = main.abs() ** 2 * 8 / n

    def game(masks):
        z = masks.double()
        return torch.sigmoid(z @ main - 0.6 * main.sum() + (z[:, 1:] * z[:, :-1]) @ pair[1:] * 0.4)

    return game


def relative_squared_error(estimate, truth):
    return float((estimate - truth).square().sum() / truth.square().sum())


def conv_net(channels=3, classes=4):
    """In training mode, with batch norms whose statistics matter."""
    net = nn.Sequential(
        nn.Conv2d(channels, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 8, 3, stride=2),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(72, classes),
    )
    return roughen(net)


def roughen(net):
    for module in net.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.running_var, 0.2, 0.6)
            nn.init.uniform_(module.weight, 0.8, 1.5)
            nn.init.normal_(module.running_mean, std=0.1)
            nn.init.normal_(module.bias, std=0.1)
    return net


def image_game(model, image, segments, target, fill=None):
    fill = image.mean((1, 2), keepdim=True) if fill is None else fill

    @torch.no_grad()
    def game(masks):
        return model(torch.where(masks[:, segments][:, None], image, fill))[:, target]

    return game


class Recorder:
    """Wraps a function, and keeps the size of each batch, and the first batch."""

    def __init__(self, function):
        self.function, self.sizes, self.first = function, [], None

    def __call__(self, batch):
        self.sizes.append(len(batch))
        self.first = batch.clone() if self.first is None else self.first
        return self.function(batch)
