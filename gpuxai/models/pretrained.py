"""Loading classifiers by name, with their own preprocessing and class names."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gpuxai.core.extras import import_extra
from gpuxai.io.images import PictureTransform

_NAMES = (
    "Name a model as 'timm/resnet50.a1_in1k', 'torchvision/resnet50' or a Hugging Face id such as "
    "'google/vit-base-patch16-224', or give a folder that timm or transformers saved."
)


@dataclass(frozen=True)
class Pretrained:
    model: nn.Module
    preprocess: Callable[..., Any]
    class_names: Sequence[str] | None
    task: str = "single_label"  # or "multi_label", "regression"

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """An explainer's options: those given, and else the model's class names and its kind of probability."""
        output = given.get("output", "raw" if self.task == "regression" else "probability")
        output = "sigmoid" if self.task == "multi_label" and output == "probability" else output
        return {"class_names": self.class_names} | given | {"output": output}


def load_text_classifier(name: str) -> Pretrained:
    """Its `preprocess` is the tokenizer."""
    folder = Path(name).expanduser()
    _read_config(folder / "config.json" if folder.is_dir() else _download_config(name))
    with torch.random.fork_rng(devices=[]):
        loaded = _transformers(str(folder) if folder.is_dir() else name, "SequenceClassification", "AutoTokenizer")
    config: Any = loaded.model.config
    if config.pad_token_id is None:  # a decoder finds each row's last token by it
        config.pad_token_id = config.eos_token_id
    return loaded


def class_names_of(config: Any) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


def load_pretrained(name: str) -> Pretrained:
    with torch.random.fork_rng(devices=[]):  # building a model draws its first weights from the global generator
        folder = Path(name).expanduser()
        if name.startswith("torchvision/") and not folder.is_dir():
            return _torchvision(name.removeprefix("torchvision/"))
        if not (folder / "config.json").is_file() and "/" not in name:
            import timm

            if timm.is_model(name):
                return _timm(name)
        if folder.is_dir():
            config = _read_config(folder / "config.json")
            return _timm(f"local-dir:{folder}") if "architecture" in config else _transformers(str(folder))
        config = _read_config(_download_config(name))
        return _timm(f"hf-hub:{name}") if "architecture" in config else _transformers(name)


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


def _read_config(path: Path) -> Any:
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
    names = model.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        names = [names.get(str(index), f"class {index}") for index in range(model.num_classes)]
    if names is not None:
        descriptions = model.pretrained_cfg.get("label_descriptions") or {}
        names = [descriptions.get(label, label) for label in names]
    elif subset := data.infer_imagenet_subset(model):
        info = data.ImageNetInfo(subset)
        names = [info.index_to_description(index) for index in range(model.num_classes)]
    transform = data.create_transform(**data.resolve_model_data_config(model))
    grey = model.pretrained_cfg.get("input_size", (3,))[0] == 1
    return Pretrained(model, transform if grey else PictureTransform(transform), names)


def _transformers(name: str, task: str = "ImageClassification", preprocessor: str = "AutoImageProcessor") -> Pretrained:
    transformers = import_extra("transformers")
    loader = getattr(transformers, f"AutoModelFor{task}")
    if type(transformers.AutoConfig.from_pretrained(name)) not in loader._model_mapping:
        raise ValueError(f"transformers cannot load {name!r} for {task}. Is it a model for another kind of input?")
    model, report = loader.from_pretrained(name, output_loading_info=True)
    if report["missing_keys"]:  # transformers fills them at random, and an explanation of that would be noise
        raise ValueError(
            f"{name!r} has no trained weights for {', '.join(sorted(report['missing_keys'])[:2])}. "
            "Choose a model fine-tuned for classification, or give the explainer your own model and output=."
        )
    config = model.config
    kind = config.problem_type or ("regression" if config.num_labels == 1 and "Sequence" in task else "single_label")
    preprocess = getattr(transformers, preprocessor).from_pretrained(name)
    return Pretrained(model, preprocess, class_names_of(config), kind.removesuffix("_classification"))


def _torchvision(name: str) -> Pretrained:
    from torchvision import models

    architecture, _, version = name.partition(".")
    if architecture not in models.list_models(models):
        raise ValueError(f"torchvision has no classifier {architecture!r}. See torchvision.models.list_models().")
    versions = models.get_model_weights(architecture).__members__
    if (version.upper() or "DEFAULT") not in versions:
        raise ValueError(f"{architecture} has no weights {version!r}. Choose from {', '.join(versions)}.")
    weights = versions[version.upper() or "DEFAULT"]
    try:
        model = models.get_model(architecture, weights=weights)
    except OSError as error:
        raise OSError(f"Could not fetch {weights.url} ({error}). Check the connection.") from error
    return Pretrained(model, PictureTransform(weights.transforms()), weights.meta["categories"])
