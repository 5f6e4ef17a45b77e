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
    # The next two are None unless a column is missed.
    unexplained: float | None = (
        None  # the share of the real outputs' variance that they explain, and perturbed rows do not
    )
    p_value: float | None = None  # against that share being zero
    hidden: dict[Hashable, float] = field(default_factory=dict)  # each column's part in it, if large and significant

    @property
    def suspicious(self) -> bool:
        return bool(self.hidden)


@dataclass(frozen=True, kw_only=True, repr=False)
class Scaffolding:
    """The result of `scaffolding`. Columns go by name, or by place if the table has no names."""

    suspicious: bool
    hidden_features: list[Hashable]  # strongest first; empty unless suspicious
    effects: dict[Hashable, float]  # on real rows, of the columns that drive them, strongest first
    evidence: tuple[Evidence, ...]
    skipped: dict[str, str]  # perturbations that the model could not take, and why
    learnt: float  # the share of the real outputs' variance that the audit can predict; it is blind to the rest
    n_rows: int
    n_evals: int

    def __repr__(self) -> str:
        def named(columns: Iterable[Hashable]) -> str:
            return ", ".join(printable(c if isinstance(c, str) else f"column {c}", 40) for c in columns)

        if self.suspicious:
            lines = [
                f"Suspicious: the outputs on real rows follow {named(self.hidden_features)}, unseen by explanations"
            ]
        else:
            lines = ["No scaffolding found"]
        lines.append(f"{self.n_rows:,} real rows; the audit predicts {self.learnt:.0%} of their outputs' variance")
        for column in self.hidden_features[:1] or list(self.effects)[:1]:
            lines.append(f"The effect of {named([column])}: {number(self.effects[column])} on real rows, and under")
            for one in self.evidence:
                line = f"  {one.perturbation:<33}{one.effects[column] / self.effects[column]:>5.0%} of that"
                if one.suspicious:
                    line += f"   suspicious: {one.unexplained:.0%} of the variance unexplained"
                lines.append(line)
        return "\n".join(lines + [f"Skipped {name}: {printable(why, 100)}" for name, why in self.skipped.items()])
