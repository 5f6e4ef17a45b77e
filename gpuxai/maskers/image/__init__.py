"""Hiding the regions of an image or volume.

`factory.Image` is the way in. For each image it makes the model's input (`reader`), cuts that into regions
(`segments`), and works out what hides them (`fills`). The result is a masker of one of three `kinds`:

- `paint.ImageMasker` paints one fill over the hidden regions.
- `blended.BlendedMasker` serves where the fill or the image itself changes from mask to mask.
- `tokens.TokenMasker` has a vision transformer leave the hidden patches out.

Throughout, an image's *planes* are its pixels with the channels first: `[C, H, W]`, or `[C, Z, H, W]` for a volume.
"""
