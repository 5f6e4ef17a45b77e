"""lime, shap and captum, called as their docs teach, with a good batch size and without gradients.

Each gets the model's own input, so none pays for preprocessing per mask.
"""

import contextlib
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import captum.attr
import numpy as np
import shap
import torch
from lime.lime_image import LimeImageExplainer
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.subjects import Network

Array = NDArray[Any]


@dataclass(frozen=True)
class Task:
    network: Network  # from a batch to the scores being explained
    image: Tensor  # [3, H, W], on the model's device
    fill: Tensor  # broadcasts to the image
    segments: Tensor  # [H, W], on the CPU
    target: int
    budget: int
    batch_size: int
    seed: int = 0

    @property
    def n_features(self) -> int:
        return int(self.segments.max()) + 1

    @torch.no_grad()
    def predict(self, batch: Array) -> Array:
        """From `[N, 3, H, W]` on the host to scores on the host."""
        return self.network(torch.from_numpy(batch).to(self.image.device)).float().cpu().numpy()


def lime(task: Task) -> Array:
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar has no switch
        result = LimeImageExplainer(random_state=task.seed).explain_instance(
            task.image.permute(1, 2, 0).contiguous().cpu().numpy(),
            lambda batch: task.predict(batch.transpose(0, 3, 1, 2)),
            labels=(task.target,),
            top_labels=None,
            hide_color=task.fill.permute(1, 2, 0).cpu().numpy(),
            num_samples=task.budget,
            batch_size=task.batch_size,
            segmentation_fn=lambda image: task.segments.numpy(),
        )
    return np.array([value for _, value in sorted(result.local_exp[task.target])])


def kernel_shap(task: Task) -> Array:
    image, fill, segments = task.image.cpu().numpy(), task.fill.cpu().numpy(), task.segments.numpy()

    def game(rows: Array) -> Array:
        blocks = (rows[start : start + task.batch_size] > 0 for start in range(0, len(rows), task.batch_size))
        batches = (np.where(masks.take(segments, 1)[:, None], image, fill) for masks in blocks)
        return np.concatenate([task.predict(batch)[:, task.target] for batch in batches])

    np.random.seed(task.seed)  # it has no other seed
    explainer = shap.KernelExplainer(game, np.zeros((1, task.n_features)))
    with warnings.catch_warnings(action="ignore"):
        values: Array = explainer.shap_values(
            np.ones(task.n_features), nsamples=task.budget - 2, l1_reg=False, silent=True
        )
    return values


def _captum(kind: Any) -> Callable[[Task], Array]:
    @torch.no_grad()
    def attribute(task: Task) -> Array:
        values: Tensor = kind(lambda batch: task.network(batch).float()).attribute(
            task.image[None],
            baselines=task.fill.expand_as(task.image)[None],
            target=task.target,
            feature_mask=task.segments.to(task.image.device)[None, None],
            n_samples=task.budget,
            perturbations_per_eval=task.batch_size,
            return_input_shape=False,
        )
        return values[0].cpu().numpy()

    return attribute


PEERS: dict[str, Callable[[Task], Array]] = {
    "lime": lime,
    "shap KernelExplainer": kernel_shap,
    "captum Lime": _captum(captum.attr.Lime),
    "captum KernelShap": _captum(captum.attr.KernelShap),
}
