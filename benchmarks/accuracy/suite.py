"""The real games, and a record on disk of every mask evaluated on them."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

import gpuxai
from benchmarks import subjects
from gpuxai.core.masker import Format, Rows
from gpuxai.engine.devices import fast_dtypes
from gpuxai.maskers.image.paint import ImageMasker

TRUTH = Path(__file__).with_name("truth.npz")
POOLS = Path(__file__).parent.parent / "pools"
TRUTH_SEED = 1_000_003  # no run that is judged uses it, for its real masks or its free ones
METHODS: dict[str, Any] = {"shap": gpuxai.Shap, "lime": gpuxai.Lime}
_WEIGHTS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "convnext-atto": "convnext_atto.d2_in1k",
    "efficientnet-b0": "efficientnet_b0.ra_in1k",
    "vit-tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
_CPU = torch.device("cpu")
_BATCH_SIZE = 8


@functools.cache
def _load(model: str) -> Any:
    return timm.create_model(f"hf-hub:timm/{_WEIGHTS[model]}", pretrained=True).eval()


@dataclass(frozen=True)
class Subject:
    """A model on a photo, and the game of its top class."""

    model: str
    photo: str
    side: int = 224
    n_segments: int = 50
    fill: str = "mean"
    output: str = "probability"  # or "logit"

    @property
    def name(self) -> str:
        photo = self.photo.split(".")[0].split("_")[0]
        return f"{self.model}-{self.side}-{photo}-{self.n_segments}-{self.fill}-{self.output}"

    @property
    def has_map(self) -> bool:
        return not self.model.startswith("vit")

    @property
    def family(self) -> str:
        """The games that are averaged together."""
        if self.output == "logit":
            return "logits"
        if not self.has_map:
            return "ViT"
        return f"{self.n_segments} regions"

    @property
    def truth_calls(self) -> dict[str, int]:
        """By method. LIME converges sooner."""
        return {"shap": 8000, "lime": 4000} if self.n_segments < 100 else {"shap": 12_000, "lime": 6000}

    @property
    def network(self) -> Any:
        return _load(self.model)

    def masker(self, segments: Any = None) -> ImageMasker:
        config = self.network.pretrained_cfg
        transform = functools.partial(subjects.preprocess, side=self.side, statistics=(config["mean"], config["std"]))
        factory = gpuxai.maskers.Image(transform, n_segments=self.n_segments, fill=self.fill)
        return factory(subjects.photo(self.photo), segments=segments)


# No constant of the estimators was set on any of these.
SUITE = [
    Subject("resnet50", "chelsea.png"),
    Subject("resnet50", "coffee.png"),
    Subject("resnet18", "camera.png"),
    Subject("convnext-atto", "motorcycle_left.png"),
    Subject("efficientnet-b0", "coffee.png", fill="blur"),
    Subject("resnet18", "motorcycle_left.png", n_segments=200),
    Subject("resnet18", "coffee.png", side=384, n_segments=200),
    Subject("vit-tiny", "chelsea.png"),
    Subject("vit-tiny", "motorcycle_left.png"),
    Subject("convnext-atto", "chelsea.png", output="logit"),
]


class _Body(nn.Module):
    """A timm model up to its last feature map, or a ViT up to its class token."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.network = subject.network
        self.has_map = subject.has_map

    def forward(self, batch: Tensor) -> Tensor:
        features: Tensor = self.network.forward_features(batch)
        return features if self.has_map else features[:, :1]


class Pool:
    """A subject's logits by mask. The body's output is kept, on disk too, so that an idea can be tried in seconds.

    The body runs in bfloat16 where the CPU has it, as it does for users. The head runs anew each time, in float32.
    """

    def __init__(self, subject: Subject, masker: ImageMasker, remembers: bool = True) -> None:
        self._folder = POOLS / subject.name
        self._remembers = remembers
        self._render = masker.renderer(Format(_CPU, channels_last=True))
        precision = "bfloat16" if torch.bfloat16 in fast_dtypes(_CPU) else "full"
        self._body = subjects.tuned(_Body(subject).eval(), masker.planes, precision)
        self._head = subject.network.forward_head
        self._known: dict[bytes, Tensor] = {}
        self._unsaved: list[bytes] = []
        for path in sorted(self._folder.glob("*.pt")) if remembers else ():
            stored = torch.load(path, mmap=True)
            self._known.update(zip(_keys(stored["masks"]), stored["features"], strict=True))

    def __call__(self, masks: Tensor) -> Tensor:
        if not self._remembers:
            self._known.clear()
        keys = _keys(np.packbits(masks.numpy(), axis=1))
        new = list({key: row for row, key in enumerate(keys) if key not in self._known}.values())
        for start in range(0, len(new), _BATCH_SIZE):
            rows = new[start : start + _BATCH_SIZE]
            # An explainer that watches the model must see the same operations whether or not a mask is on record.
            with torch.no_grad(), torch._C.DisableTorchFunction():  # noqa: SLF001
                features = self._body(self._render(Rows(masks[rows], masks[rows])))
            self._known.update(zip((keys[row] for row in rows), features.clone(), strict=True))
            self._unsaved += [keys[row] for row in rows]
        with torch.no_grad():
            logits: Tensor = self._head(torch.stack([self._known[key] for key in keys]).float())
        return logits

    def save(self) -> None:
        """Add a file with the masks that are new."""
        if not self._unsaved:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        masks = torch.tensor([list(key) for key in self._unsaved], dtype=torch.uint8)
        features = torch.stack([self._known[key] for key in self._unsaved])
        partial = self._folder / "partial"
        torch.save({"masks": masks, "features": features}, partial)
        partial.replace(self._folder / f"{len(list(self._folder.iterdir()))}.pt")
        self._unsaved = []


def _keys(packed_masks: Any) -> list[bytes]:
    return [row.tobytes() for row in np.asarray(packed_masks)]
