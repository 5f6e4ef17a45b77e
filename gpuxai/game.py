"""Where methods, maskers and the engine meet.

A mask is a boolean row with one entry per feature; true means kept. A masker turns masks into model inputs,
the engine turns those into outputs, and a method sees only masks and outputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn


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
    backgrounds: Tensor | None = None  # [B]: which background each row shows, where there are several


class Features(Protocol):
    """How one input's features lie to each other, on the host."""

    @property
    def n_features(self) -> int: ...

    @property
    def grid(self) -> tuple[int, ...] | None:
        """The shape of the grid that they form, in row-major order, if they form one."""

    def neighbours(self) -> Tensor | None:
        """The pairs that lie side by side, `[E, 2]`, if the input has such an order."""

    def hierarchy(self) -> list[tuple[int, int]] | None:
        """The D - 1 merges that join them into one, like with like. Merge i makes node D + i."""


class Masker(Features, Protocol):
    """One input, seen as features that can be hidden. Subclasses inherit the answers that most give."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row of the model's batch."""

    @property
    def device(self) -> torch.device:
        """Where the user's input was."""

    @property
    def kind(self) -> Hashable:
        """Equal for maskers whose rows can share a batch."""

    @property
    def n_backgrounds(self) -> int:
        """A mask's output is the mean over this many rows."""
        return 1

    def renderer(self, format: Format) -> Callable[[Rows], Any]:
        """A function from rows to a new batch of model inputs."""

    def join(self, batches: Sequence[Any]) -> Any:
        """One batch from those of several maskers of this kind."""
        return torch.cat(list(batches))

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
    def precision_error(self) -> float:
        """The error of fast arithmetic, as a share of the outputs' spread."""

    @property
    def neighbours(self) -> Tensor | None:
        """The masker's, on the host."""


class Player(Protocol):
    """Evaluates several games at once, so that their rows share forward batches."""

    @property
    def games(self) -> Sequence[Game]: ...

    def play(self, masks: dict[int, Tensor], logits: bool = False) -> dict[int, Tensor]:
        """From masks `[M, D]` to outputs `[M, T]`, or with the logits `[M, T + K]`, keyed by the game's place."""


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
