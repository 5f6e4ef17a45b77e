"""Refusing a normalisation layer that is in training mode, where no adapter could put it in eval mode.

Its answers depend on the batch, and every call changes its running statistics.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

CALL_EVAL = "Call .eval() on any module inside it, before scripting or exporting that"

# Among the arguments of the dispatcher's batch norms, which serve instance norms too.
_RUNNING_MEAN = 3
_TRAINING = 5
_BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm", "miopen_batch_norm")


def check_function(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """For a torch function that is about to run, so that the statistics are still untouched."""
    if func is F.batch_norm and kwargs["training"] and args[1] is not None:
        raise _refusal()
    if func is F.instance_norm and kwargs["use_input_stats"] and kwargs["running_mean"] is not None:
        raise _refusal()


class ScriptedNorms(TorchDispatchMode):
    """Finds such a layer inside TorchScript or an exported program too. It slows a model, so is used on suspicion."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_training = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in _BATCH_NORMS and len(args) > _TRAINING:
            self._is_training |= args[_RUNNING_MEAN] is not None and args[_TRAINING] is True
        return func(*args, **(kwargs or {}))

    def check(self) -> None:
        """Afterwards, as TorchScript would turn an error from inside into one of its own."""
        if self._is_training:
            raise _refusal()


def _refusal() -> ValueError:
    return ValueError(
        "The model holds a batch or instance norm in training mode, where each call changes the model. "
        f"{CALL_EVAL}; or give the explainer the module itself."
    )
