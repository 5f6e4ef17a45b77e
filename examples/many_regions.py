"""The figure of docs/images.md: 500 regions of a 512-pixel photo. It takes under a minute on a CPU."""

import skimage.data
import timm

import gpuxai

model = timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True)
transform = timm.data.create_transform(input_size=512, crop_pct=1.0)
names = timm.data.ImageNetInfo().label_descriptions()

explainer = gpuxai.ImageExplainer(model, transform, n_segments=500, output="probability", class_names=names)
explanation = explainer.explain(skimage.data.coffee(), budget=600)
print(explanation)
explanation.plot(path="many-regions.png")
