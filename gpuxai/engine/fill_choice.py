"""Choosing a fill that hides, for a masker that offers several."""

from gpuxai.core.masker import DeviceMasker
from gpuxai.engine.batches import Batcher, Runner
from gpuxai.engine.probe import Probe


def better_fill(probe: Probe, batcher: Batcher, runner: Runner) -> tuple[DeviceMasker | None, int]:
    """One of the masker's `other_fills` to use in its place, if any, and the model calls that it took to tell."""
    return None, 0
