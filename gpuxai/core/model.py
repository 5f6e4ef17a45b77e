"""What maskers and the engine may know of a model. The adapters that answer are in `gpuxai.models`."""

import enum
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from gpuxai.core.trees import Ensemble

OUTPUTS = ("raw", "probability", "softmax", "sigmoid", "log_odds")
SCORES = ("logits", "probabilities")
Output = str | Callable[[Any], Any]  # one of OUTPUTS, or a function of what the model returns
Autocast = Callable[[], AbstractContextManager[Any]]


class UnreadableScoresError(TypeError):
    """The model ran, but what it returned is not scores."""


class ScoreKind(enum.Enum):
    """What a model's scores mean."""

    LOGITS = enum.auto()  # or margins: any real numbers, of which the greatest wins
    INDEPENDENT_LOGITS = enum.auto()  # each column is the log-odds of a label of its own
    BINARY_LOGITS = enum.auto()  # the log-odds of two classes, each the other's negative
    PROBABILITIES = enum.auto()  # of classes that exclude each other, so a row sums to 1
    INDEPENDENT_PROBABILITIES = enum.auto()  # each column on its own, as from a sigmoid
    LOG_PROBABILITIES = enum.auto()  # a softmax can take them for logits, but a sigmoid cannot
    LABELS = enum.auto()  # one column of integers, which may be the predicted class
    AMOUNTS = enum.auto()  # from a regressor
    UNKNOWN = enum.auto()  # all from 0 to 1, or none above 0: logits, or else probabilities or their logarithms

    @property
    def is_logit(self) -> bool:
        return self in (ScoreKind.LOGITS, ScoreKind.INDEPENDENT_LOGITS, ScoreKind.BINARY_LOGITS)

    @property
    def is_probability(self) -> bool:
        return self in (ScoreKind.PROBABILITIES, ScoreKind.INDEPENDENT_PROBABILITIES)


@dataclass(frozen=True, kw_only=True)
class TextInput:
    """How a model reads text. The defaults are for one that does not say."""

    needs_tokenizer: bool = False  # it takes token ids, and not strings
    tokenizer: Any = None  # a pipeline's own
    max_length: int | None = None  # the tokens that a pipeline cuts a text to
    max_positions: int | None = None  # the most tokens that the model can read
    pad_token_id: int | None = None
    end_token_id: int | None = None
    pads_left: bool = False  # it reads the last position, whether or not that is padding
    needs_token_types: bool = False


class ModelAdapter(ABC):
    """A model, with the knowledge of what it is given and what its scores mean.

    What a model *returns* may be a tensor, an array or an object. Its *scores* are that as `[B, C]`. Its *outputs* are
    the numbers being explained, which the `output` option makes of the scores. Each default here means "not known".
    """

    given: Any  # the model, as the user passed it
    function: Callable[..., Any]  # what is called
    output: Output

    module: nn.Module | None = None  # the module that is called, or whose method is
    estimator: Any = None  # any other object whose method is called, such as a scikit-learn estimator
    takes_tensors: bool = False  # it is a module's forward pass, so a table must reach it as a tensor
    is_scikit_learn: bool = False
    # What the scores mean, if the user or the model's type or configuration says. Otherwise the probe must show it.
    known_kind: ScoreKind | None = None
    # A classifier's `predict`, where another method gives the scores. It may not choose the class that scores highest.
    predictor: "ModelAdapter | None" = None
    has_own_decision_rule: bool = False  # `predict` is known to choose otherwise, as under a tuned threshold
    promises_independent_rows: bool = False  # it is all library code, which scores each row on its own
    has_independent_columns: bool = False  # it is known to be a multi-label model
    saved_class_names: Sequence[str] | None = None  # those that came with a model that was loaded by name
    one_column_kind: ScoreKind | None = None  # set only in a copy from `with_both_classes`
    text_input: TextInput = TextInput()
    max_batch_size: int | None = None

    @property
    def labels(self) -> list[Any] | None:
        """A classifier's own label for each column of the scores, which may be a number other than its index."""
        return None

    @property
    def is_classifier(self) -> bool:
        """Whether it is an estimator that was fitted to classes."""
        return False

    @property
    def class_names(self) -> Sequence[Any] | None:
        return self.saved_class_names

    @property
    def fitted_columns(self) -> Sequence[str] | None:
        """The names of the table's columns that it was fitted on, in their order."""
        return None

    @property
    def was_fitted_on_array(self) -> bool:
        """Whether it is known to have been fitted on a table without names."""
        return False

    @property
    def dtype(self) -> torch.dtype | None:
        """The floating-point type of the weights."""
        return None

    @property
    def device(self) -> torch.device | None:
        """Where the weights are."""
        return None

    @property
    def in_channels(self) -> int | None:
        """The channels that its first convolution reads."""
        return None

    @property
    def may_prefer_channels_last(self) -> bool:
        """Whether it may hold convolutions, which run faster on images in that memory layout."""
        return True

    @property
    def has_embeddings(self) -> bool:
        """Whether it looks integers up in a table, and so may need them as integers."""
        return False

    def ensemble(self) -> Ensemble | None:
        """The trees of a forest or boosted ensemble, as they are now."""
        return None

    def digest(self, dtype: torch.dtype | None = None) -> str | None:
        """A fingerprint of the weights; with `dtype`, as if the floating-point ones were of that type."""
        return None

    @property
    @abstractmethod
    def units(self) -> str:
        """The name of the outputs, as `Explanation.output` gives it."""

    @abstractmethod
    def patch_size(self) -> tuple[int, int]:
        """The height and width of a vision transformer's patches. It raises if the model's cannot be dropped."""

    @abstractmethod
    def eval_no_grad(self, device: torch.device) -> AbstractContextManager[None]:
        """Eval mode without gradients or autocast, whatever the caller's modes. Every flag is put back afterwards.

        Another thread that asks for the same module waits until then.
        """

    @abstractmethod
    def scores(self, function: Callable[..., Any], batch: Any, n_rows: int, autocast: Autocast) -> Tensor:
        """Call the model on a masker's batch, and give `[n_rows, C]`.

        Args:
            function: `self.function`, or a faster copy of it that the engine made.
            autocast: makes the context to call it in.
        """

    @abstractmethod
    def with_both_classes(self, kind: ScoreKind) -> Self:
        """For a binary classifier that scores only its second class: a copy whose scores have a column for each."""


def both_classes(scores: Tensor, kind: ScoreKind) -> Tensor:
    """From the second of two classes' scores `[B, 1]` to those of both, `[B, 2]`."""
    if kind.is_logit:
        return torch.cat([-scores, scores], 1)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return torch.cat([1 - scores, scores], 1)


def tensors_of(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())
