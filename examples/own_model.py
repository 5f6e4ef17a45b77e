"""Explain your own module: here a small CNN, trained on the spot to tell which half of a picture holds a square."""

import torch
from torch import nn

import gpuxai

torch.manual_seed(0)
labels = torch.randint(2, (512,))
images = torch.rand(512, 3, 32, 32) / 2
for image, label, row in zip(images, labels, torch.randint(24, (512,)), strict=True):
    image[0, row : row + 8, 4 + 16 * label : 12 + 16 * label] = 1

model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(32, 2))
optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
for batch in torch.randint(512, (100, 32)):
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
    optimiser.step()

explainer = gpuxai.ImageExplainer(model, n_segments=16, output="probability", class_names=["left", "right"])
explanation = explainer.explain(images[0])
print(explanation)
explanation.plot(path="own-model.png")
