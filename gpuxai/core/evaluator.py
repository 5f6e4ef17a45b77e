"""What a method is handed in place of the model.

A *game* is one input's map from masks to the outputs being explained. An *evaluator* evaluates the games of several
inputs at once, so that their rows share forward passes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from gpuxai.core.features import Features
from gpuxai.core.trees import TreeContext

N_ENDS = 2  # a game's ends are its masks with all features kept and with none

# What can be read from a forward pass. Each is float64 but the last, with a row for each of M masks:
#   "values"    [M, T]  The game's value v(mask) for each of the T targets: the model's output, and no attribution.
#   "logits"    [M, K]  Where those come from a softmax, the log-probabilities of the distinct targets, then of their
#                       chief rivals, and last of all other classes as one. K is 0 for any other game.
#   "decision"  [M, 2]  1 where the model's decision on the whole input stands, and the margin by which it does.
#                       Only for a method whose `Needs` ask for it.
#   "map"       [M, cells, R] float32  Each part of the model's last feature map, projected on R directions. First come
#                       the head's gradients: of each of the K logits less the first, or if K is 0 of each target's
#                       output. The rest are random. Only for a game whose features say `has_feature_map`, and M > 0.
OutputName = Literal["values", "logits", "decision", "map"]
Outputs = Mapping[OutputName, Tensor]


def distinct_targets(targets: Sequence[int]) -> list[int]:
    """The classes of the first columns of the "logits" output, in order."""
    return list(dict.fromkeys(targets))


@dataclass(frozen=True, kw_only=True, eq=False)
class Game:
    """What is known of one input's game before a method evaluates any mask."""

    features: Features
    targets: tuple[int, ...]  # the T columns of the model's scores that are explained
    ends: Tensor  # [2, T] float64: the outputs with all kept and with none kept, on the device that outputs arrive on
    spread: Tensor  # [T]: the outputs' standard deviation over a few masks
    # [backgrounds, T] float64, on the CPU: each background's outputs with none kept. None if there is only one.
    background_outputs: Tensor | None = None
    end_maps: Tensor | None = None  # [2, cells, R]: the "map" output of the ends, if there is one
    cheap: bool = False  # the model is so fast that more calls lower the error sooner than a surrogate would
    precision_error: float = 0.0  # the error of 16-bit arithmetic, as a share of the outputs' spread
    decision: str = ""  # in words, for a method that needs the "decision" output

    @property
    def n_features(self) -> int:
        return self.features.count

    @property
    def n_targets(self) -> int:
        return self.ends.shape[1]

    def precision_variance(self, values: Tensor) -> Tensor:
        """The variance that 16-bit arithmetic adds to each of the values `[T, D]`, as `[T, 1]`.

        Rounded weights shift every output in the same way, so no residual shows this error.
        """
        return self.precision_error**2 * values.square().mean(1, keepdim=True)


@dataclass(frozen=True, kw_only=True)
class GradientContext:
    """The model on one image, for methods that need its gradients."""

    module: nn.Module | None
    scores: Callable[[Tensor], Tensor]  # from a batch to [B, C], with gradients
    outputs: Callable[[Tensor], Tensor]  # from those to the targets' outputs [B, T]
    scores_are_the_modules: bool  # `scores` is a call of `module` and nothing more
    # The module has one column, and `scores` has both classes': the module's negated or complemented, then its own.
    adds_first_class: bool = False
    targets: Sequence[int]
    image: Tensor  # a batch of one, as the model reads it
    baselines: Tensor  # the image with all hidden, once for each background
    channel_axis: int | None  # of a batch
    batch_size: int

    def per_pixel(self, batch: Tensor) -> Tensor:
        """The sum over the channels of a batch."""
        return batch if self.channel_axis is None else batch.sum(self.channel_axis)


class Evaluator(ABC):
    """Evaluates masks. Games go by their index in `games`, and any of them may be asked for at any time."""

    games: Sequence[Game]

    @abstractmethod
    def evaluate(
        self,
        masks: Mapping[int, Tensor],
        *,
        outputs: Sequence[OutputName] = ("values",),
        backgrounds: Mapping[int, Tensor] | None = None,
    ) -> dict[int, Outputs]:
        """The named outputs for each game's masks `[M, D]`, which are on the CPU. M may be 0.

        Each mask is averaged over all backgrounds, unless `backgrounds` `[M]` names one for it. Where the neighbourhood
        is `Bins`, hidden values are drawn at random, and that number is the seed of the mask's draws.
        """

    def values(self, masks: Mapping[int, Tensor], backgrounds: Mapping[int, Tensor] | None = None) -> dict[int, Tensor]:
        """Short for `evaluate`, where only the targets' outputs `[M, T]` are wanted."""
        evaluated = self.evaluate(masks, backgrounds=backgrounds)
        return {index: outputs["values"] for index, outputs in evaluated.items()}

    def end_logits(self, index: int) -> Tensor:
        """The "logits" output with all kept and with none kept, `[2, K]`. It costs no model call."""
        return self.games[index].ends[:, :0]

    def with_gradients(self, index: int, work: Callable[[GradientContext], Tensor]) -> Tensor:
        """Run `work` on the model as it was given, with gradients on."""
        raise TypeError("These games have no model to differentiate. Use a method that only hides, such as 'shap'.")

    def trees(self) -> TreeContext:
        raise TypeError("These games have no trees to read. Use a method that only hides, such as 'shap'.")
