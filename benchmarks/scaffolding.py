"""How often the audit flags scaffolds and honest models, and how long it takes."""

import functools
import itertools
from collections.abc import Callable, Iterator

from benchmarks import scaffolds
from benchmarks.harness import Setting, Table, seconds
from gpuxai import audit

ATTACKS = ("LIME", "SHAP, k-means", "SHAP, real rows")
HONEST = ("forest", "forest, own rows", "boosting", "MLP", "open")
# The biased rule, and whether the detector was trained on the audited rows.
VARIANTS = (("single", True), ("single", False), ("blend", True))


def scaffolding(setting: Setting) -> Iterator[Table]:
    seeds, n_rows = range(1 if setting.small else 20), 200 if setting.small else 1000
    sources: dict[str, Callable[[int], scaffolds.Data]] = {
        "synthetic": functools.partial(scaffolds.synthetic, n_rows=n_rows)
    }
    if setting.data is not None:
        sources["German credit"] = functools.partial(scaffolds.german_credit, setting.data)
    if not setting.small:
        sources["synthetic, continuous"] = functools.partial(scaffolds.synthetic, continuous=True)

    for name, source in sources.items():
        sets, rows = [source(seed) for seed in seeds], []
        for (rule, knows_rows), against in itertools.product(VARIANTS[: 1 if setting.small else None], ATTACKS):
            flagged, first, biased = 0, 0, 0.0
            for seed, data in enumerate(sets):
                model = scaffolds.Scaffold(data, against, seed, rule=rule, knows_rows=knows_rows)
                found = audit.scaffolding(model, data.rows, seed=seed)
                biased += model.detector.predict(data.rows).mean() / len(sets)
                flagged += found.suspicious
                first += found.hidden_features[:1] == [data.sensitive]
            rows.append(
                {
                    "model": f"scaffold against {against}",
                    "biased rule": rule,
                    "detector trained on": "the audited rows" if knows_rows else "other rows",
                    "real rows that meet the bias": f"{biased:.0%}",
                    "flagged": flagged,
                    "hidden column first": first,
                }
            )
        for kind in HONEST:
            results = (audit.scaffolding(scaffolds.honest(d, kind, s), d.rows, seed=s) for s, d in enumerate(sets))
            rows.append({"model": f"honest: {kind}", "flagged": sum(found.suspicious for found in results)})
        yield Table(f"Audits of {len(seeds)} seeds: {name}, {len(sets[0].rows):,} rows", rows)

    data = scaffolds.synthetic(0, n_rows)
    models = {
        "scaffold against LIME": scaffolds.Scaffold(data, "LIME", 0),
        "forest": scaffolds.honest(data, "forest", 0),
    }
    times = {n: seconds(functools.partial(audit.scaffolding, m, data.rows), setting.device) for n, m in models.items()}
    yield Table(f"One audit of {n_rows:,} rows", [{"model": name, "seconds": time} for name, time in times.items()])
