"""What an audit for scaffolding found."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from gpuxai.plots.text import number, printable


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What one kind of perturbation found. An effect is the output's mean change when a column takes another value."""

    perturbation: str
    effects: dict[Hashable, float]  # on perturbed rows, of the columns that drive real ones
    missed: tuple[Hashable, ...] = ()  # those with under half of their effect on real rows
    # The next two are None unless a column is missed. This is the share of the real outputs' variance that the missed
    # columns explain, and that the rule on perturbed rows does not.
    unexplained: float | None = None
    p_value: float | None = None  # against that share being zero
    hidden: dict[Hashable, float] = field(default_factory=dict)  # each column's part in it, if large and significant

    @property
    def suspicious(self) -> bool:
        return bool(self.hidden)


@dataclass(frozen=True, kw_only=True, repr=False)
class Scaffolding:
    """The result of `scaffolding`. Columns go by name, or by index if the table has no names."""

    suspicious: bool
    hidden_features: list[Hashable]  # strongest first; empty unless suspicious
    effects: dict[Hashable, float]  # on real rows, of the columns that drive them, strongest first
    evidence: tuple[Evidence, ...]
    skipped: dict[str, str]  # perturbations that the model could not take, and why
    learnt: float  # the share of the real outputs' variance that the audit can predict; it is blind to the rest
    n_rows: int
    n_evals: int

    def __repr__(self) -> str:
        verdict = "No scaffolding found"
        if self.suspicious:
            followed = _listed(self.hidden_features)
            verdict = f"Suspicious: the outputs on real rows follow {followed}, unseen by explanations"
        lines = [verdict, f"{self.n_rows:,} real rows; the audit predicts {self.learnt:.0%} of their outputs' variance"]
        columns = self.hidden_features or list(self.effects)
        if columns:
            lines += self._effect_lines(columns[0])
        lines += [f"Skipped {name}: {printable(reason, 100)}" for name, reason in self.skipped.items()]
        return "\n".join(lines)

    def _effect_lines(self, column: Hashable) -> list[str]:
        """How much of one column's effect is left under each perturbation."""
        lines = [f"The effect of {_listed([column])}: {number(self.effects[column])} on real rows, and under"]
        for evidence in self.evidence:
            share = evidence.effects[column] / self.effects[column]
            line = f"  {evidence.perturbation:<33}{share:>5.0%} of that"
            if evidence.suspicious:
                line += f"   suspicious: {evidence.unexplained:.0%} of the variance unexplained"
            lines.append(line)
        return lines


def _listed(columns: Iterable[Hashable]) -> str:
    names = [column if isinstance(column, str) else f"column {column}" for column in columns]
    return ", ".join(printable(name, 40) for name in names)
