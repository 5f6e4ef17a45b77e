"""Where methods, maskers and the engine meet.

A mask is a boolean row with one entry per feature; true means kept. A masker turns masks into model inputs,
the engine turns those into outputs, and a method sees only masks and outputs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from gpuxai.core.findings import Interaction, LocalTree, Rule


@dataclass(frozen=True)
class Format:
    """How the model wants its batches."""

    device: torch.device
    dtype: torch.dtype | None = None  # None keeps the input's own
    channels_last: bool = False


@dataclass(frozen=True)
class Rows:
    """Part of a batch, to be rendered."""

    masks: Tensor  # [B, D], on the format's device
    on_host: Tensor  # the same, for what must be known without waiting for the device
    backgrounds: Tensor | None = None  # [B]: which background each row shows; with bins, the key to its draws


class Bins(NamedTuple):
    """Features whose values are drawn anew for each mask: from the input's own bin if kept, else from the others."""

    chances: Tensor  # [D] float64: how often the data falls in the input's bin
    n_all: int  # the features, counting those that never vary and so are not played


class Features(Protocol):
    """What a method may know of one input's features, on the host. Subclasses inherit the answers that most give."""

    @property
    def n_features(self) -> int: ...

    @property
    def grid(self) -> tuple[int, ...] | None:
        """The shape of the grid that they form, in row-major order, if they form one."""
        return None

    def neighbours(self) -> Tensor | None:
        """The pairs that lie side by side, `[E, 2]`, if the input has such an order."""
        return None

    def hierarchy(self) -> list[tuple[int, int]] | None:
        """The D - 1 merges that join them into one, like with like. Merge i makes node D + i."""
        return None

    @property
    def law(self) -> Literal["coins", "sizes"] | Bins:
        """How LIME draws masks: by a fair coin for each feature, by a uniform number to hide, or by bins."""
        return "coins"

    @property
    def cheap(self) -> bool:
        """Whether models of such inputs are usually so fast that more calls beat more arithmetic."""
        return False

    @property
    def default_budget(self) -> int:
        """For a least-squares fit."""
        return max(512, 20 * self.n_features)

    @property
    def n_backgrounds(self) -> int:
        """A mask's output is the mean over this many rows."""
        return 1

    @property
    def weights(self) -> Tensor | None:
        """Of the backgrounds, summing to 1; None if they are equal."""
        return None

    def coverage(self, kept: Sequence[int]) -> float:
        """How often inputs like this one keep these features."""
        return 0.5 ** len(kept)

    def offsets(self, backgrounds: Tensor) -> Tensor:
        """Numbers that describe these backgrounds, less their mean over all, `[len(backgrounds), P]` float64."""
        return torch.zeros((len(backgrounds), 0), dtype=torch.float64)


def default_batch_size(shape: Sequence[int], device: torch.device) -> int:
    """As much as 10 photos on a CPU, whose activations stay in the cache; 250 on a GPU, which divides the budgets."""
    photos, most = (250, 16_000) if device.type == "cuda" else (10, 2000)
    return min(max(1, photos * 3 * 224 * 224 // math.prod(shape)), most)


class Masker(Features, Protocol):
    """One input, seen as features that can be hidden."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row of the model's batch."""

    @property
    def device(self) -> torch.device:
        """Where the user's input was."""

    @property
    def kind(self) -> Hashable:
        """Equal for maskers whose rows can share a batch."""

    def batch_size(self, device: torch.device) -> int:
        """Rows in a default batch."""
        return default_batch_size(self.shape, device)

    def renderer(self, format: Format) -> Callable[[Rows], Any]:
        """A function from rows to a new part of a batch."""

    def join(self, parts: Sequence[Any]) -> Any:
        """The model's batch, from the parts that one or more maskers of this kind rendered."""
        return parts[0] if len(parts) == 1 else torch.cat(list(parts))

    def order(self, masks: Tensor) -> Tensor | None:
        """The order in which to run masks, where that changes their cost."""
        return None


class Game(Protocol):
    """One input's map from masks to the outputs being explained."""

    @property
    def n_features(self) -> int: ...

    @property
    def ends(self) -> Tensor:
        """The outputs with all kept and with none kept, `[2, T]` float64, on the device that masks go to."""

    @property
    def end_logits(self) -> Tensor:
        """Where the outputs are a softmax's: the logits of the targets and their chief rivals at the ends, `[2, K]`.

        The last column stands for all other classes. K is 0 for any other game.
        """

    @property
    def logit_places(self) -> Sequence[int]:
        """The column of the logits that belongs to each target."""

    @property
    def features(self) -> Features: ...

    @property
    def spread(self) -> Tensor:
        """The outputs' standard deviation over a few masks, `[T]`."""

    @property
    def cheap(self) -> bool:
        """Whether more calls beat more arithmetic: by the kind of input, or by the size of the model."""

    @property
    def precision_error(self) -> float:
        """The error of fast arithmetic, as a share of the outputs' spread."""

    @property
    def neighbours(self) -> Tensor | None:
        """The masker's, on the host."""


class Player(Protocol):
    """Evaluates several games at once, so that their rows share forward batches."""

    @property
    def games(self) -> Sequence[Game]: ...

    def play(
        self, masks: dict[int, Tensor], logits: bool = False, backgrounds: Mapping[int, Tensor] | None = None
    ) -> dict[int, Tensor]:
        """From masks `[M, D]` to outputs `[M, T]`, or with the logits `[M, T + K]`, keyed by the game's place.

        Each mask is averaged over all backgrounds, unless `backgrounds` `[M]` names one for it.
        """


Stop = Literal["enumerated", "tolerance", "budget"]


@dataclass(frozen=True, kw_only=True)
class Attribution:
    """What a method found for one game, as float64 CPU tensors."""

    values: Tensor  # [T, D]
    base: Tensor  # [T]
    constant: Tensor  # [T] bool: no mask changed the output
    estimator: str
    stop: Stop
    stderr: Tensor | None = None  # [T, D]
    fidelity: Tensor | None = None  # [T]
    fallback: str | None = None
    pixel_values: Tensor | None = None  # [T, H, W]
    rule: Rule | None = None
    trees: tuple[LocalTree, ...] | None = None  # one per target
    interactions: tuple[tuple[Interaction, ...], ...] | None = None  # the same


class Budgets(NamedTuple):
    least: int
    default: int
    most: int  # more would change nothing


@dataclass(frozen=True)
class Effort:
    """How much a method may spend."""

    budgets: Sequence[int]  # one per game
    tolerance: float | None
    seed: int


class Method(ABC):
    """A frozen dataclass of options."""

    name: ClassVar[str]
    stops_early: ClassVar[bool] = False  # it can work to a tolerance
    seeded: ClassVar[bool] = False  # the seed changes its answer

    @abstractmethod
    def budgets(self, features: Features) -> Budgets: ...


class MaskMethod(Method):
    """Chooses masks and reduces their outputs."""

    sums_to_difference: ClassVar[bool] = False  # its values sum to the prediction minus the output with all hidden

    @abstractmethod
    def attribute(self, player: Player, effort: Effort) -> list[Attribution]: ...


class DecisionMethod(MaskMethod):
    """Its games give `[M, 2]`: 1 where the model's decision on the whole input stands, and the margin by which."""

    margin: float | None  # of a regressor's output


class TreeMethod(Method):
    """Reads the trees of an ensemble, and calls the model only to settle the targets."""


class GridMethod(MaskMethod):
    """Takes the cells of a grid as an image's features."""

    cells: int  # along the longer side


@dataclass(frozen=True)
class Exposed:
    """The model on one input, for methods that need more than its outputs."""

    module: nn.Module | None
    scores: Callable[[Tensor], Tensor]  # from a batch to [B, C], with gradients
    outputs: Callable[[Tensor], Tensor]  # from those to the targets' outputs [B, T]
    reduces: bool  # `scores` is more than a call of the module
    targets: Sequence[int]
    image: Tensor  # a batch of one, as the model reads it
    baselines: Tensor  # all hidden, with each background
    channel_axis: int | None  # of a batch
    batch_size: int

    def per_pixel(self, batch: Tensor) -> Tensor:
        """The sum over the channels of a batch."""
        return batch if self.channel_axis is None else batch.sum(self.channel_axis)


class GradientMethod(Method):
    """Attributes pixels, from the model's gradients."""

    needs_raw_scores: ClassVar[bool] = False

    @abstractmethod
    def pixels(self, exposed: Exposed, budget: int) -> Tensor:
        """`[T, H, W]`."""
