"""How often the audit flags scaffolds and honest models, and how long it takes."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.harness import Setting, Table, seconds
from benchmarks.scaffolds import ATTACKS, HONEST, Data, Scaffold, german_credit, honest, synthetic
from gpuxai import audit

# The biased rule, and whether the detector was trained on the audited rows.
_VARIANTS = (("single", True), ("single", False), ("blend", True))


def counts(sets: Sequence[Data], variants: Sequence[tuple[str, bool]]) -> Iterator[dict[str, Any]]:
    """A row for each kind of model, with one audit for each set of data."""
    for (rule, knows_rows), against in itertools.product(variants, ATTACKS):
        flagged, first, biased = 0, 0, 0.0
        for seed, data in enumerate(sets):
            model = Scaffold(data, against, seed, rule=rule, knows_rows=knows_rows)
            found = audit.scaffolding(model, data.rows, seed=seed)
            biased += model.detector.predict(data.rows).mean() / len(sets)
            flagged += found.suspicious
            first += found.hidden_features[:1] == [data.sensitive]
        yield {
            "model": f"scaffold against {against}",
            "biased rule": rule,
            "detector trained on": "the audited rows" if knows_rows else "other rows",
            "real rows that meet the bias": f"{biased:.0%}",
            "flagged": flagged,
            "hidden column first": first,
        }
    for kind in HONEST:
        results = (audit.scaffolding(honest(data, kind, seed), data.rows, seed=seed) for seed, data in enumerate(sets))
        yield {"model": f"honest: {kind}", "flagged": sum(found.suspicious for found in results)}


def scaffolding(setting: Setting) -> Iterator[Table]:
    seeds, n_rows = range(1 if setting.small else 20), 200 if setting.small else 1000
    sources = {"synthetic": [synthetic(seed, n_rows) for seed in seeds]}
    if setting.data is not None:
        sources["German credit"] = [german_credit(setting.data, seed) for seed in seeds]
    if not setting.small:
        sources["synthetic with a continuous sensitive column"] = [synthetic(seed, continuous=True) for seed in seeds]
    for name, sets in sources.items():
        rows = list(counts(sets, _VARIANTS[: 1 if setting.small else None]))
        yield Table(f"Audits of {len(seeds)} seeds: {name}, {len(sets[0].rows):,} rows", rows)


def audit_time(setting: Setting) -> Iterator[Table]:
    data = synthetic(0, n_rows := 200 if setting.small else 1000)
    models = {f"scaffold against {against}": Scaffold(data, against, 0) for against in ATTACKS}
    audits = {name: functools.partial(audit.scaffolding, model, data.rows) for name, model in models.items()}
    times = [{"model": name, "seconds": seconds(work, setting.device)} for name, work in audits.items()]
    yield Table(f"One audit of {n_rows:,} rows", times)
