"""A classifier that tells wolves from huskies by the snow, after Ribeiro, Singh and Guestrin (2016).

The script draws its own cartoon pictures, and trains a small CNN on them twice.
"""

from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import nn

import gpuxai

SIZE = 48
CLASSES = ["husky", "wolf"]


def pictures(wolf, snow):
    """A head on grass or snow for each pair of flags, `[N, 3, SIZE, SIZE]`, and where the heads are.

    A husky has a white muzzle and blue eyes; a wolf has a brown muzzle and amber eyes.
    """
    n = len(wolf)

    def colour(flag, if_true, if_false):
        chosen = torch.where(flag[:, None], torch.tensor(if_true), torch.tensor(if_false))
        return (chosen + 0.03 * torch.randn(n, 1))[:, :, None, None]

    axis = torch.linspace(-1, 1, SIZE)
    x = (axis - 0.2 * (torch.rand(n, 1, 1, 1) - 0.5)).abs()  # a head is symmetric
    y = axis[:, None] - 0.2 * torch.rand(n, 1, 1, 1)
    ears = ((x - 0.28).abs() < 0.4 * (y + 0.72)) & (y < -0.2) & (x < 0.44)
    head = (x.hypot(y) < 0.48) | ears
    ground = colour(snow, [0.88, 0.91, 0.96], [0.27, 0.45, 0.2])
    images = torch.where(head, 0.3 + 0.15 * torch.rand(n, 1, 1, 1), ground)
    images = torch.where(x.hypot(y - 0.2) < 0.24, colour(wolf, [0.62, 0.53, 0.42], [0.78, 0.78, 0.78]), images)
    images = torch.where((x - 0.2).hypot(y + 0.12) < 0.08, colour(wolf, [0.9, 0.65, 0.1], [0.3, 0.65, 0.95]), images)
    images = torch.where(x.hypot(y - 0.14) < 0.08, 0.05, images)
    return (images + 0.04 * torch.randn(n, 1, SIZE, SIZE)).clamp(0, 1), head[:, 0]


def train(images, wolf, steps):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 4, stride=2), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2)),
    )
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for batch in torch.randint(len(images), (steps, 32)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), wolf[batch].long()).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


class Finding(NamedTuple):
    samples: torch.Tensor  # a few training pictures
    accuracy: float  # on new pictures like the training ones
    fair_accuracy: float  # on new pictures whose ground says nothing of the animal
    explanation: gpuxai.Explanation  # of a husky on snow
    on_animal: float  # the share of the absolute values that lies on the animal


def study(seed=0, steps=300, budget=1000):
    """Train with every wolf on snow and every husky on grass, then with both on both."""
    torch.manual_seed(seed)
    wolf, mixed = torch.arange(512) % 2 == 1, torch.arange(512) % 4 >= 2
    (husky_on_snow,), (head,) = pictures(torch.tensor([False]), torch.tensor([True]))

    def accuracy(model, snow):
        return (model(pictures(wolf, snow)[0]).argmax(1) == wolf).float().mean().item()

    findings = {}
    for name, snow in {"Only wolves on snow": wolf, "Both animals on both grounds": mixed}.items():
        images, _ = pictures(wolf, snow)
        model = train(images, wolf, steps)
        explainer = gpuxai.ImageExplainer(model, n_segments=30, output="probability", class_names=CLASSES)
        explanation = explainer.explain(husky_on_snow, budget=budget)
        areas = explanation.segments.flatten().bincount()[explanation.segments]
        weight = explanation.heatmap().abs() / areas  # each region's value, spread over its pixels
        on_animal = float(weight[head].sum() / weight.sum())
        findings[name] = Finding(images[:4], accuracy(model, snow), accuracy(model, mixed), explanation, on_animal)
    return findings


def draw(findings, path):
    figure = Figure((10, 5.2), layout="constrained")
    for row, (name, finding) in zip(figure.subfigures(2), findings.items(), strict=True):
        row.suptitle(f"{name}: {finding.fair_accuracy:.0%} right on a fair test", fontweight="bold", x=0.01, ha="left")
        *samples, plain, painted = row.subplots(1, 6, width_ratios=[1, 1, 1, 1, 2, 2])
        for place, axes in enumerate(samples):
            axes.imshow(finding.samples[place].permute(1, 2, 0))
            axes.set_title(CLASSES[place % 2], fontsize=10)
        samples[0].set_xlabel("training pictures", loc="left")
        explanation = finding.explanation
        plain.imshow(explanation.input)
        plain.set_title(f'A husky, called "{explanation.target_names[0]}"', fontsize=10)
        heatmap = explanation.heatmap()
        painted.imshow(explanation.input.float().mean(2), cmap="gray")
        painted.imshow(heatmap / heatmap.abs().max(), cmap="RdBu_r", vmin=-1, vmax=1, alpha=0.75)
        painted.set_title(f"Why: {finding.on_animal:.0%} on the animal", fontsize=10)
        for axes in row.axes:
            axes.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    findings = study()
    for name, finding in findings.items():
        print(f"{name}: {finding.accuracy:.0%} right on its own kind, {finding.fair_accuracy:.0%} on a fair test.")
        called = finding.explanation.target_names[0]
        print(f"  It calls a husky on snow a {called}. {finding.on_animal:.0%} of the explanation is on the animal.")
    draw(findings, "husky-or-wolf.png")
