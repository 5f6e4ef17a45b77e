"""Explain a detected box, a region of a segmentation map, and similarity to another image.

Run it with box, region or similarity. Box and similarity need the transformers extra, and download a model.
"""

import sys

import skimage.data
import torch
from PIL import Image

import gpuxai


@torch.no_grad()
def box():
    """Why does the detector find the cup?"""
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    model = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    processor = AutoImageProcessor.from_pretrained("facebook/detr-resnet-50", size={"height": 224, "width": 336})
    photo, cup = Image.fromarray(skimage.data.coffee()), model.config.label2id["cup"]
    found = model(**processor(photo, return_tensors="pt"))
    query = found.logits[0].softmax(1)[:, cup].argmax()
    scorer = gpuxai.scorers.Box(found.pred_boxes[0, query], cup)
    return gpuxai.ImageExplainer(model, processor, output=scorer, class_names=["cup"]).explain(photo, "partition")


def region():
    """Why is this spot labelled as coin? The stand-in segmenter marks what is brighter than its surroundings."""

    def segmenter(batch):
        return 20 * (batch - torch.nn.functional.avg_pool2d(batch, 41, 1, 20, count_include_pad=False))

    image = torch.from_numpy(skimage.data.coins()[::3, ::3] / 255).float()
    mask = torch.zeros_like(image, dtype=torch.bool)
    mask[38:45, 65:72] = True
    return gpuxai.ImageExplainer(segmenter, output=gpuxai.scorers.Region(mask), class_names=["coin"]).explain(image)


@torch.no_grad()
def similarity():
    """What makes this photo resemble a picture of a helmet alone?"""
    from transformers import AutoImageProcessor, AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small")
    processor = AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    photo = Image.fromarray(skimage.data.astronaut())
    scorer = gpuxai.scorers.Similarity(model(**processor(photo.crop((270, 335, 512, 512)), return_tensors="pt")))
    explainer = gpuxai.ImageExplainer(model, processor, output=scorer, fill="drop", class_names=["like the helmet"])
    return explainer.explain(photo, "partition")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["box", "region", "similarity"]:
        explanation = {"box": box, "region": region, "similarity": similarity}[name]()
        print(explanation)
        explanation.plot(path=f"{name}.png")
