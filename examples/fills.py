"""The figure of docs/images.md: how the way of hiding changes the answer. It takes a few minutes on a CPU."""

import skimage.data
from matplotlib.figure import Figure

import gpuxai
from gpuxai.plots.overlay import view

backgrounds = [skimage.data.grass(), skimage.data.brick(), skimage.data.rocket()]
fills = {
    "mean": "mean",
    "black": "black",
    "blur": "blur",
    "inpaint": "inpaint",
    "3 backgrounds": backgrounds,
    "drop": "drop",
}
figure = Figure((13, 2.7), layout="constrained")
for axes, (name, fill) in zip(figure.subplots(1, len(fills)), fills.items(), strict=True):
    explainer = gpuxai.ImageExplainer.from_pretrained(
        "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", fill=fill, n_segments=30
    )
    explanation = explainer.explain(skimage.data.coffee(), target="espresso", budget=300)
    axes.imshow(view(explanation, 0, 224).overlay)
    axes.set_title(name)
    axes.set_axis_off()
figure.savefig("fills.png", dpi=90)
