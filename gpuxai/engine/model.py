"""The user's model, and the ways in which it can be run."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.game import Format
from gpuxai.engine.batches import Runner
from gpuxai.engine.devices import check_device, fast_dtypes
from gpuxai.engine.outputs import OUTPUTS, Output
from gpuxai.engine.replica import Replica, can_replicate, tensors_of
from gpuxai.engine.variant import Variant

_HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Tuning:
    """A faster way to run the model, which a probe must confirm."""

    half: torch.dtype | None
    channels_last: bool


def predict_function(model: Any) -> Any:
    """What to call for a model's scores, which for a scikit-learn estimator is a method."""
    names = () if callable(model) else ("predict_proba", "decision_function", "predict")
    return next((getattr(model, name) for name in names if hasattr(model, name)), model)


class Model:
    """A module or callable, with the options that say how to run it."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        output: Output = "raw",
        device: str | torch.device | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        compile: bool = False,
    ) -> None:
        if not callable(function):
            hint = (
                "To load one by name, use from_pretrained."
                if isinstance(function, str)
                else "Pass its predict function."
            )
            raise TypeError(f"The model must be a module or a callable, not a {type(function).__name__}. {hint}")
        if not callable(output):
            one_of("output", output, OUTPUTS)
        one_of("precision", precision, ("auto", "full", *_HALVES))
        self.function = function
        self.output = output
        self.precision = precision
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self.compile = compile
        self.gives_logits = output == "softmax"  # known, and so not to be guessed from the scores' range
        self.gives_probabilities = getattr(function, "__name__", "") == "predict_proba"
        self._device = None if device is None else check_device(device)
        self._moved, self._tuned = Replica(), Replica()
        self.frozen: dict[Any, Runner | None] | None = None  # by format, while the weights are known not to change

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """No code of the user's runs inside, so a compiled model may hold its weights as constants."""
        self.frozen = {} if self.compile else None
        try:
            yield
        finally:
            self.frozen = None

    @property
    def estimator(self) -> Any:
        """The object whose method is called, if one is."""
        return getattr(self.function, "__self__", None)

    @property
    def classes(self) -> list[Any] | None:
        """The labels of a scikit-learn classifier, where the outputs are their scores."""
        classes: Any = getattr(self.estimator, "classes_", None)
        scored = getattr(self.function, "__name__", "") != "predict" and not callable(self.output)
        return classes.tolist() if scored and getattr(classes, "ndim", 0) == 1 else None

    @property
    def module(self) -> nn.Module | None:
        """The module that is called, or whose method is."""
        owner = getattr(self.function, "__self__", self.function)
        return owner if isinstance(owner, nn.Module) else None

    def _tensors(self) -> Iterator[Tensor]:
        return iter(()) if self.module is None else tensors_of(self.module)

    @property
    def dtype(self) -> torch.dtype | None:
        """The model's own precision, if it shows one."""
        return next((tensor.dtype for tensor in self._tensors() if tensor.is_floating_point()), None)

    def digest(self) -> str | None:
        """A fingerprint of the weights, where the model shows them."""
        if self.module is None:
            return None
        digest = hashlib.sha256()
        for tensor in self.module.state_dict().values():
            if isinstance(tensor, Tensor) and not (tensor.is_meta or tensor.is_quantized or tensor.is_sparse):
                digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]

    def device(self, of_input: torch.device) -> torch.device:
        return self._device or check_device(next((t.device for t in self._tensors() if not t.is_meta), of_input))

    @contextmanager
    def evaluating(self, device: torch.device) -> Iterator[None]:
        """Eval mode without gradients, whatever the caller's modes; every flag is put back afterwards."""
        module = self.module
        parts = () if module is None else module.modules()
        flags = [(part, part.training) for part in parts if hasattr(part, "training")]  # frozen scripts have none
        switch = any(training for _, training in flags)
        try:
            if module is not None and switch:
                with suppress(NotImplementedError):  # an exported program's mode is fixed
                    module.eval()
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
                yield
        finally:
            # Through train(), which some modules override. Parents come first, so children have the last word.
            for part, training in flags if switch else ():
                if part.training != training:
                    part.train(training)

    def tunings(self, device: torch.device, shape: tuple[int, ...], exact: bool) -> list[Tuning]:
        """What to try, best first. `exact` rules out 16-bit arithmetic."""
        module = self.module
        parts = () if module is None else module.modules()
        n_convs = sum(isinstance(part, nn.Conv2d) or getattr(part, "original_name", "") == "Conv2d" for part in parts)
        # The layout gains nothing in a vision transformer, whose one convolution only cuts patches.
        channels_last = len(shape) == 3 and (module is None or n_convs > 1)
        if self.precision in _HALVES and not exact:
            return [Tuning(_HALVES[self.precision], layout) for layout in sorted({channels_last, False}, reverse=True)]
        earn = self.precision == "auto" and not exact and self.dtype in (torch.float32, None)
        halves = fast_dtypes(device) if earn else []
        return [Tuning(half, channels_last) for half in halves] + [Tuning(None, True)] * channels_last

    def variant(
        self,
        device: torch.device,
        tuning: Tuning | None = None,
        folds: Mapping[nn.Conv2d, nn.Module] | None = None,
    ) -> Variant:
        """The model as given, or tuned. A tuned variant lasts until the next is made, as they share one copy."""
        function, dtype, autocast = self.function, self.dtype, None
        channels_last = tuning is not None and tuning.channels_last
        half = tuning.half if tuning else None
        elsewhere = next((tensor.device for tensor in self._tensors() if not tensor.is_meta), device) != device
        if isinstance(function, nn.Module) and dtype is not None and (tuning or elsewhere) and can_replicate(function):
            replica = self._tuned if tuning else self._moved
            function = replica.build(function, Format(device, half, channels_last), folds or {})
            dtype = half or dtype
        elif elsewhere:
            raise ValueError(f"This model cannot be copied to {device}. Move it there yourself, or leave device unset.")
        else:
            autocast = half
        two_sided = self.output == "raw" and getattr(function, "__name__", "") == "decision_function"
        output = _both_margins if two_sided and len(self.classes or ()) == 2 else self.output
        return Variant(function, Format(device, dtype, channels_last), autocast, output)


def _both_margins(margins: Any) -> Tensor:
    """A binary classifier scores only its second class, but either may be the one predicted."""
    return torch.as_tensor(margins).reshape(-1, 1) * torch.tensor([-1, 1])
