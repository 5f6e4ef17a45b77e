"""The runner that evaluates an input's masks: the variant that its probe chose, compiled if the user asked."""

from gpuxai.engine.batches import Batcher, Runner
from gpuxai.engine.precision import SHARE_FOR_ROUNDING, measure_errors
from gpuxai.engine.probe import Probe
from gpuxai.engine.variants import TunedVariants, Variant

# By a variant's format and autocast dtype. None means that freezing was tried, and failed.
FrozenRunners = dict[tuple[object, ...], Runner | None]


class Runners:
    """The runners of one evaluation. `frozen` is None unless the weights are known not to change."""

    def __init__(
        self, as_given: Variant, tuned: TunedVariants, batcher: Batcher, compile: bool, frozen: FrozenRunners | None
    ) -> None:
        self.as_given = as_given
        self._tuned = tuned
        self._batcher = batcher
        self._compile = compile
        self._frozen = frozen

    def is_ready(self, probe: Probe) -> bool:
        """Whether this input's variant can run without the weights being copied again."""
        return probe.tuning is None or self._tuned.is_built(probe.tuning)

    def for_input(self, probe: Probe) -> Runner:
        variant = self.as_given if probe.tuning is None else self._tuned.get(probe.tuning)
        if self._compile and self._frozen is not None:
            key = (variant.format, variant.autocast_dtype)
            if key not in self._frozen:
                self._frozen[key] = self._freeze(variant, probe)
            frozen = self._frozen[key]
            if frozen is not None:
                return frozen
        return variant.runner(compile=self._compile)

    def _freeze(self, variant: Variant, probe: Probe) -> Runner | None:
        """The variant compiled with its weights as constants, if that works and agrees with the probe."""
        try:
            runner = variant.runner(compile=True, freeze=True)
            (error,) = measure_errors(runner, [probe], self._batcher, with_empty_mask=True)
        except Exception:  # such as a break in the graph; plain compilation remains
            return None
        return runner if error <= max(2 * probe.game.precision_error, SHARE_FOR_ROUNDING) else None
