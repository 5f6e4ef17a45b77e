"""Loading classifiers by name, with their own preprocessing and class names."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gpuxai.core.extras import import_extra
from gpuxai.core.random_state import seeded_generator
from gpuxai.io.images import PictureTransform
from gpuxai.models.hugging_face import class_names_of, head_in_name, pad_token_id_of

_NAMES = (
    "Name a model as 'timm/resnet50.a1_in1k', 'torchvision/resnet50' or a Hugging Face id such as "
    "'google/vit-base-patch16-224', or give a folder that timm or transformers saved."
)
# Heads that score tokens, choices or pixels, and whose weights have the names of a classifier's.
_OTHER_HEADS = ("TokenClassification", "MultipleChoice", "QuestionAnswering", "Segmentation", "Detection")


@dataclass(frozen=True)
class Pretrained:
    """A classifier that was loaded by name. It can stand for the model in an explainer."""

    model: nn.Module
    preprocess: Callable[..., Any]  # an image transform or processor, or a tokenizer
    class_names: Sequence[str] | None
    is_regressor: bool = False

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """An explainer's options: those given, and by default a classifier's probabilities."""
        return {"output": "raw" if self.is_regressor else "probability"} | given


def load_text_classifier(name: str) -> Pretrained:
    folder = Path(name).expanduser()
    _read_config(name)  # for our own, clearer errors
    with seeded_generator():  # building a model draws its first weights
        loaded = _transformers(str(folder) if folder.is_dir() else name, "SequenceClassification", "AutoTokenizer")
    config: Any = loaded.model.config
    if pad_token_id_of(config) is None:  # without one, a decoder takes only one text at a time
        config.pad_token_id = _spare_token_id(loaded.preprocess)
    return loaded


def _spare_token_id(tokenizer: Any) -> int | None:
    """A token to pad with. A decoder reads the last one that is not padding, so it must be one that ends no text."""
    added_ids = tokenizer("")["input_ids"]
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
    return next((token_id for token_id in candidates if token_id is not None and token_id not in added_ids[-1:]), None)


def load_image_classifier(name: str) -> Pretrained:
    folder = Path(name).expanduser()
    with seeded_generator():  # building a model draws its first weights
        if name.startswith("torchvision/") and not folder.is_dir():
            return _torchvision(name.removeprefix("torchvision/"))
        if "/" not in name and not (folder / "config.json").is_file():
            import timm

            if timm.is_model(name):
                return _timm(name)
        if folder.is_dir():
            timm_name, transformers_name = f"local-dir:{folder}", str(folder)
        else:
            timm_name, transformers_name = f"hf-hub:{name}", name
        if "architecture" in _read_config(name):  # transformers writes "architectures"
            return _timm(timm_name)
        return _transformers(transformers_name, "ImageClassification", "AutoImageProcessor")


def reads_text(name: str) -> bool:
    """Whether a model that can be loaded by name is one of text, and not of images. No weights are read."""
    folder = Path(name).expanduser()
    if not folder.is_dir() and (name.startswith("torchvision/") or "/" not in name):
        return False
    return "vocab_size" in _read_config(name)


def _download_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    if name.count("/") != 1 or name.startswith(("/", ".", "~")) or Path(name).exists():
        raise ValueError(f"{name!r} is neither a model's name nor a folder. {_NAMES}")
    try:
        return Path(hf_hub_download(name, "config.json"))
    except (OSError, ValueError) as error:
        raise OSError(
            f"The model {name!r} is not a folder here, and could not be fetched from Hugging Face "
            f"({type(error).__name__}). Check the name and the connection. {_NAMES}"
        ) from error


def _read_config(name: str) -> Any:
    """The config.json of a local folder or of a repository on the hub."""
    folder = Path(name).expanduser()
    path = folder / "config.json" if folder.is_dir() else _download_config(name)
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read {str(path)!r} ({error}). {_NAMES}") from None


def _timm(name: str) -> Pretrained:
    import timm
    import timm.data

    data: Any = timm.data
    model: Any = timm.create_model(name, pretrained=True)
    if not model.num_classes:
        raise ValueError(
            f"{name!r} has no classification head. Choose a fine-tuned model, or use ImageExplainer(model)."
        )
    transform = data.create_transform(**data.resolve_model_data_config(model))
    is_grey = model.pretrained_cfg.get("input_size", (3,))[0] == 1
    return Pretrained(model, transform if is_grey else PictureTransform(transform), _timm_class_names(model, data))


def _timm_class_names(model: Any, timm_data: Any) -> list[str] | None:
    """Those saved with the model, or else ImageNet's if it has as many classes as one of ImageNet's subsets."""
    labels = model.pretrained_cfg.get("label_names")
    if isinstance(labels, dict):
        labels = [labels.get(str(index), f"class {index}") for index in range(model.num_classes)]
    if labels is not None:
        descriptions = model.pretrained_cfg.get("label_descriptions") or {}
        return [descriptions.get(label, label) for label in labels]
    subset = timm_data.infer_imagenet_subset(model)
    if not subset:
        return None
    imagenet = timm_data.ImageNetInfo(subset)
    return [imagenet.index_to_description(index) for index in range(model.num_classes)]


def _transformers(name: str, task: str, preprocessor: str) -> Pretrained:
    transformers = import_extra("transformers")
    loader = getattr(transformers, f"AutoModelFor{task}")
    known_configs = loader._model_mapping  # noqa: SLF001  # an Auto class lists its architectures nowhere else
    config = transformers.AutoConfig.from_pretrained(name)
    if type(config) not in known_configs:
        raise ValueError(f"transformers cannot load {name!r} for {task}. Is it a model for another kind of input?")
    _check_head(name, config.architectures or (), task)
    # A checkpoint in 16 bits is widened, so that the engine has a reference to measure faster arithmetic against.
    model, report = loader.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:  # transformers fills them at random, and an explanation of that would be noise
        raise ValueError(
            f"{name!r} has no trained weights for {', '.join(sorted(report['missing_keys'])[:2])}. "
            "Choose a model fine-tuned for classification, or give the explainer your own model and output=."
        )
    config = model.config
    if config.problem_type:
        is_regressor = config.problem_type == "regression"
    else:
        is_regressor = config.num_labels == 1 and task == "SequenceClassification"
    preprocess = getattr(transformers, preprocessor).from_pretrained(name)
    return Pretrained(model, preprocess, class_names_of(config), is_regressor)


def _check_head(name: str, architectures: Sequence[str], task: str) -> None:
    """Heads for other tasks, such as labelling each token, have weights that a classifier would load in silence."""
    for architecture in architectures:
        if head_in_name(architecture).endswith(_OTHER_HEADS):
            raise ValueError(
                f"{name!r} is a {architecture}, and not a model for {task}, which gives one row of scores for each "
                "input. Load it yourself, and give the explainer the model with output= a function that picks scores."
            )


def _torchvision(name: str) -> Pretrained:
    from torchvision import models

    architecture, _, version = name.partition(".")
    if architecture not in models.list_models(models):
        raise ValueError(f"torchvision has no classifier {architecture!r}. See torchvision.models.list_models().")
    versions = models.get_model_weights(architecture).__members__
    weights = versions.get(version.upper() or "DEFAULT")
    if weights is None:
        raise ValueError(f"{architecture} has no weights {version!r}. Choose from {', '.join(versions)}.")
    try:
        model = models.get_model(architecture, weights=weights)
    except OSError as error:
        raise OSError(f"Could not fetch {weights.url} ({error}). Check the connection.") from error
    return Pretrained(model, PictureTransform(weights.transforms()), weights.meta["categories"])
