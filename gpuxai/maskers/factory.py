"""What turns each input of one kind into its masker."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from gpuxai.core.masker import DeviceMasker
from gpuxai.core.method import Method
from gpuxai.core.model import ModelAdapter
from gpuxai.io.sources import Source


class MaskerFactory(ABC):
    """A kind of input, with the options that say how to cut it into features and hide them.

    Calling it on an input gives that input's masker. `Image`, `Text` and `Table` are the built-in ones.
    """

    input_options: ClassVar[tuple[str, ...]] = ()  # the keywords that `explain` may pass on for each input
    is_slow: ClassVar[bool] = False  # making a masker takes long enough to be worth worker processes

    @abstractmethod
    def __call__(self, input: Any, method: Method | None = None, /) -> DeviceMasker:
        """The input's masker. Some methods need their own kind, as occlusion needs a grid. None is as for SHAP."""

    def bind(self, model: ModelAdapter, *, compiled: bool) -> Self:
        """This factory, set up for a model. An explainer calls it once, and `self` is left as it was.

        Args:
            compiled: the model will run through `torch.compile`, so every batch must have one shape.
        """
        return self

    @property
    def allows_16_bits(self) -> bool:
        """Whether `precision="auto"` may try 16-bit arithmetic on this kind of input."""
        return True

    def objection(self, method: Method) -> str | None:
        """Why a method cannot explain this kind of input, with the remedy, or None if it can."""
        reads = method.requirements().reads
        if reads == "gradients":
            return f"The method {method.name!r} works on the pixels of an image. Use 'shap' or 'lime' here."
        if reads == "trees":
            return f"The method {method.name!r} needs a TabularExplainer of a tree ensemble. Use 'shap' here."
        return None

    def source(self, inputs: Any, targets: Any, shareable: bool, /) -> Source:
        """Read the inputs of `explain_many`. A subclass also takes its `input_options`, by keyword."""
        return Source(inputs, targets, shareable=shareable)

    def reference_input(self) -> Any:
        """A fixed input, on which a run tells models and preprocessing apart. Only kinds that runs take have one."""
        raise NotImplementedError

    def fingerprint(self, reference: DeviceMasker) -> dict[str, Any]:
        """As JSON, what decides the answers beyond the description's `masking`, given the reference input's masker."""
        return {}
