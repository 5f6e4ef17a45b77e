"""Forward hooks on a module that other threads may be calling too."""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


def hook_in_this_thread(layer: nn.Module, hook: Callable[[nn.Module, Any, Any], Any]) -> RemovableHandle:
    """Register a forward hook that neither sees nor changes the calls of other threads."""
    thread = threading.get_ident()

    def filtered(module: nn.Module, args: Any, output: Any) -> Any:
        return hook(module, args, output) if threading.get_ident() == thread else None

    return layer.register_forward_hook(filtered)
