"""Where methods, maskers and the engine meet.

A mask is a boolean row with one entry per feature; true means kept. A masker turns masks into model inputs,
the engine turns those into outputs, and a method sees only masks and outputs.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    """How the model wants its batches."""

    device: torch.device
    dtype: torch.dtype | None = None  # None keeps the input's own
    channels_last: bool = False


class Masker(Protocol):
    """One input, seen as features that can be hidden."""

    @property
    def n_features(self) -> int: ...

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row of the model's batch."""

    @property
    def device(self) -> torch.device:
        """Where the user's input was."""

    @property
    def kind(self) -> Hashable:
        """Equal for maskers whose rows can share a batch."""

    def neighbours(self) -> Tensor | None:
        """The pairs of features that lie side by side, `[E, 2]`, if the input has such an order."""

    def renderer(self, format: Format) -> Callable[[Tensor], Tensor]:
        """A function from masks `[B, D]` on the format's device to a new batch of model inputs."""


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


@dataclass(frozen=True)
class Attribution:
    """What a method found for one game, as float64 CPU tensors."""

    values: Tensor  # [T, D]
    stderr: Tensor  # [T, D]
    base: Tensor  # [T]
    fidelity: Tensor  # [T]
    constant: Tensor  # [T] bool: no mask changed the output
    estimator: str
    stop: Stop
    fallback: str | None = None


@dataclass(frozen=True)
class Effort:
    """How much a method may spend."""

    budgets: Sequence[int]  # one per game
    tolerance: float | None
    seed: int


@runtime_checkable
class Method(Protocol):
    """A frozen dataclass of options that chooses masks and reduces their outputs."""

    @property
    def name(self) -> str: ...

    def attribute(self, player: Player, effort: Effort) -> list[Attribution]: ...
