"""How the engine is to run a model."""

from dataclasses import dataclass

import torch

from gpuxai.core.checks import one_of, whole_number

HALF_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The first four are the user's, as `Explainer` describes them. `explain_game` and `compat` set the others."""

    device: torch.device | None = None
    precision: str = "auto"
    batch_size: int | None = None
    compile: bool = False

    try_forms: bool = True  # find which of the masker's `forms` the model takes, such as channels first or last
    tune: bool = True  # look for a faster variant of the model
    skip_model_checks: bool = False  # probe only with all kept and none kept, and accept even a noisy model
    cheap_multiply_adds: int | None = None  # in place of `cost.cheap_limit`
    unnamed_column: str = "class"  # what a column of the scores is called, before its number, if it has no name

    def __post_init__(self) -> None:
        one_of("precision", self.precision, ("auto", "full", *HALF_DTYPES))
        if self.batch_size is not None:
            object.__setattr__(self, "batch_size", whole_number("batch_size", self.batch_size, 1))

    @property
    def forced_dtype(self) -> torch.dtype | None:
        """The 16-bit type that the user insists on, if any."""
        return HALF_DTYPES.get(self.precision)
