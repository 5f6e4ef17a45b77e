"""The built-in kinds of input. Each can be the second argument of `gpuxai.Explainer`."""

from gpuxai.maskers.image.factory import Image
from gpuxai.maskers.table.factory import Table
from gpuxai.maskers.text.factory import Text

__all__ = ["Image", "Table", "Text"]
