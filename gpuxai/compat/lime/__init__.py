"""The interface of the lime package, on gpuxai's engine. It does not need lime."""

from gpuxai.compat.lime import explanation, lime_image, lime_tabular, lime_text, submodular_pick
from gpuxai.compat.lime.lime_image import LimeImageExplainer
from gpuxai.compat.lime.lime_tabular import LimeTabularExplainer
from gpuxai.compat.lime.lime_text import LimeTextExplainer
from gpuxai.compat.lime.submodular_pick import SubmodularPick

__all__ = [
    "LimeImageExplainer",
    "LimeTabularExplainer",
    "LimeTextExplainer",
    "SubmodularPick",
    "explanation",
    "lime_image",
    "lime_tabular",
    "lime_text",
    "submodular_pick",
]
