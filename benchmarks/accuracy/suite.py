"""The real games, and a record on disk of every mask evaluated on them.

Run this module to make truth.npz: `python -m benchmarks.accuracy.suite`.
"""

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
from gpuxai.maskers.image.paint import ImageMasker

TRUTH = Path(__file__).with_name("truth.npz")
POOLS = Path(__file__).parent.parent / "pools"
TRUTH_SEED = 1_000_003  # no run that is judged uses it
OUTPUTS = ("probability", "logit")
METHODS: dict[str, Any] = {"shap": gpuxai.Shap, "lime": gpuxai.Lime}
_WEIGHTS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "vit-tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}


@functools.cache
def _load(model: str, side: int) -> Any:
    size = {"img_size": side} if model.startswith("vit") else {}
    return timm.create_model(f"hf-hub:timm/{_WEIGHTS[model]}", pretrained=True, **size).eval()  # type: ignore[arg-type]


@dataclass(frozen=True)
class Subject:
    """A model on a photo. It gives two games: the top class's probability, and its logit."""

    model: str
    side: int
    photo: str
    segmenter: str
    n_segments: int
    fill: str
    truth_calls: int  # for SHAP; LIME converges sooner, and gets half
    tuning: bool = False  # the estimator's constants were chosen on these, so they are not reported

    @property
    def name(self) -> str:
        photo = self.photo.split(".")[0].split("_")[0]
        return f"{self.model}-{self.side}-{photo}-{self.segmenter}{self.n_segments}-{self.fill}"

    @property
    def network(self) -> nn.Module:
        return _load(self.model, self.side)  # type: ignore[no-any-return]

    def masker(self, segments: Any = None) -> ImageMasker:
        config = _load(self.model, self.side).pretrained_cfg
        transform = functools.partial(subjects.preprocess, side=self.side, statistics=(config["mean"], config["std"]))
        factory = gpuxai.maskers.Image(transform, segments=self.segmenter, n_segments=self.n_segments, fill=self.fill)
        return factory(subjects.photo(self.photo), segments=segments)


SUITE = [
    Subject("resnet18", 96, "chelsea.png", "slic", 50, "mean", 16_000, tuning=True),
    Subject("resnet18", 96, "astronaut.png", "slic", 100, "blur", 16_000, tuning=True),
    Subject("vit-tiny", 112, "chelsea.png", "slic", 40, "black", 16_000, tuning=True),
    Subject("resnet18", 96, "rocket.jpg", "slic", 40, "segment_mean", 16_000, tuning=True),
    Subject("resnet18", 96, "coffee.png", "slic", 50, "mean", 16_000),
    Subject("resnet18", 96, "motorcycle_left.png", "grid", 30, "black", 16_000),
    Subject("resnet18", 96, "camera.png", "slic", 60, "blur", 16_000),
    Subject("resnet18", 98, "coffee.png", "grid", 196, "mean", 32_000),
    Subject("resnet18", 96, "coins.png", "slic", 100, "segment_mean", 16_000),
    Subject("resnet50", 96, "camera.png", "slic", 40, "mean", 12_000),
    Subject("vit-tiny", 112, "motorcycle_left.png", "slic", 60, "mean", 16_000),
    Subject("resnet18", 224, "motorcycle_left.png", "slic", 50, "mean", 12_000),
]


class Pool:
    """A subject's logits by mask. Each is computed once and kept on disk, so that an idea can be tried in seconds.

    With a `target`, only its probability and logit are kept, as the long runs need no more.
    """

    def __init__(self, subject: Subject, masker: ImageMasker, target: int | None = None) -> None:
        self._path = POOLS / f"{subject.name}-{'runs' if target is None else 'truth'}.npz"
        self._target = target
        self._render = masker.renderer(Format(torch.device("cpu"), channels_last=True))
        self._network = subjects.tuned(subject.network, masker.planes, "full")
        self._known: dict[bytes, Any] = {}
        if self._path.exists():
            with np.load(self._path) as stored:
                self._known = dict(zip(map(bytes, stored["masks"]), stored["outputs"], strict=True))
        self._n_saved = len(self._known)

    @torch.no_grad()
    def __call__(self, masks: Tensor) -> Tensor:
        keys = list(map(bytes, np.packbits(masks.numpy(), axis=1)))
        new = list({key: row for row, key in enumerate(keys) if key not in self._known}.values())
        for rows in (new[start : start + 12] for start in range(0, len(new), 12)):
            outputs = self._network(self._render(Rows(masks[rows], masks[rows])))
            if self._target is not None:
                outputs = torch.stack([outputs.softmax(1), outputs], 2)[:, self._target].clone()
            self._known.update(zip((keys[row] for row in rows), outputs.numpy(), strict=True))
        return torch.from_numpy(np.stack([self._known[key] for key in keys]))

    def save(self) -> None:
        if len(self._known) > self._n_saved:
            POOLS.mkdir(exist_ok=True)
            masks = np.frombuffer(b"".join(self._known), np.uint8).reshape(len(self._known), -1)
            np.savez(
                partial := self._path.with_suffix(".part.npz"),
                masks=masks,
                outputs=np.stack(list(self._known.values())),
            )
            partial.replace(self._path)
            self._n_saved = len(self._known)


def truth_of(subject: Subject) -> dict[str, Any]:
    """Long runs of plain regression: values and standard errors `[output, D]`, and the segments they are for."""
    with np.load(TRUTH) as stored:  # a subject keeps its segments, which another scikit-image might draw otherwise
        masker = subject.masker(stored.get(f"{subject.name}/segments"))
    target = int(subject.network(masker.planes[None]).argmax())
    pool = Pool(subject, masker, target)
    arrays = {"segments": masker.segments.numpy().astype(np.uint8), "target": np.array(target)}
    for (name, method), calls in zip(METHODS.items(), (subject.truth_calls, subject.truth_calls // 2), strict=True):
        result = gpuxai.explain_game(pool, masker.features.count, method(estimator="regression"), calls, TRUTH_SEED)
        assert result.stderr is not None
        arrays |= {f"{name}/values": result.values.numpy(), f"{name}/stderr": result.stderr.numpy()}
        pool.save()
    return {f"{subject.name}/{key}": array for key, array in arrays.items()}


if __name__ == "__main__":
    np.savez_compressed(TRUTH, **{key: array for subject in SUITE for key, array in truth_of(subject).items()})
