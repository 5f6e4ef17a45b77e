"""Whether a command's input holds images, texts or rows. Its name narrows the choice, and the model settles it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import gpuxai

if TYPE_CHECKING:
    from gpuxai.explainers.explainer import Explainer


class Kind(NamedTuple):
    """A kind of input. Its classes go by name, so that --help need not import them."""

    explainer: str
    masker: str
    second: str  # what a factory returns beside the model
    options: tuple[str, ...]


KINDS = {
    "image": Kind("ImageExplainer", "Image", "preprocess", ("segments", "n_segments", "fill")),
    "text": Kind("TextExplainer", "Text", "tokenizer", ("features", "fill")),
    "table": Kind("TabularExplainer", "Table", "background", ("background", "n_background", "drop", "fill")),
}


def possible_kinds(source: Path, column: str | None, several: bool = False) -> list[str]:
    """What a file or folder may hold, the likeliest first. `several` is for a run, and not for one explanation."""
    from gpuxai.io.documents import JSON_SUFFIXES, TABLE_SUFFIXES, TEXT_SUFFIXES
    from gpuxai.io.folder import IMAGE_SUFFIXES, Folder
    from gpuxai.io.text_files import holds_json_texts

    if not source.exists():
        raise FileNotFoundError(f"There is no {'folder or ' if several else ''}file {str(source)!r}. Check the path.")
    suffix = source.suffix.lower()
    if source.is_dir() or suffix in IMAGE_SUFFIXES:
        if column is not None:
            raise ValueError("--column names the texts in a CSV or JSON Lines file. Leave it out here.")
        if not several:
            return ["image"]
        has_images, has_texts = Folder(source).found(), Folder(source, TEXT_SUFFIXES).found()
        return [kind for kind, found in [("image", has_images), ("text", has_texts)] if found] or ["image"]

    if column is not None:
        return ["text"]
    if suffix in TEXT_SUFFIXES or (suffix in JSON_SUFFIXES and holds_json_texts(source)):
        return ["text", "table"]
    if suffix in TABLE_SUFFIXES | JSON_SUFFIXES:
        return ["table", "text"]
    return ["text", "table"] if several else ["image", "text", "table"]


def kind_of(explainer: "Explainer") -> str:
    """The name of an explainer's kind, or "" if it has a masker of the user's own."""
    for name, kind in KINDS.items():
        if isinstance(explainer.masker, getattr(gpuxai.maskers, kind.masker)):
            return name
    return ""


def kinds_taken_by(made: Any) -> list[str]:
    """What a factory's model may take, judged by what is returned beside it."""
    if not (isinstance(made, tuple) and len(made) == 2):
        if _starts_with_a_vectorizer(made):
            return ["text"]
        return ["table"] if hasattr(made, "n_features_in_") else ["text", "table"]
    _, second = made
    if second is None:
        return list(KINDS)
    if hasattr(second, "convert_ids_to_tokens"):
        return ["text"]
    return ["image"] if callable(second) else ["table"]


def _starts_with_a_vectorizer(model: Any) -> bool:
    """Whether this is a scikit-learn pipeline, or a search over one, whose first step reads texts."""
    model = getattr(model, "best_estimator_", model)
    while hasattr(model, "named_steps"):
        _, model = model.steps[0]
    return hasattr(model, "build_analyzer")
