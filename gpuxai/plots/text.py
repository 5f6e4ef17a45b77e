"""Explanations in words."""

from gpuxai.explanation import Z95, Explanation

UNITS = {"raw": "output", "sigmoid": "probability", "log_odds": "log-odds"}
_METHODS = {"shap": "SHAP", "lime": "LIME", "banzhaf": "Banzhaf", "rise": "RISE", "gradcam": "Grad-CAM", "lrp": "LRP"}
_STOPS = {"enumerated": "exact", "tolerance": "tolerance met", "budget": "budget spent"}


def printable(text: str, width: int) -> str:
    """A user's text on one line, without control characters, cut to `width`."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return text if len(text) <= width else text[: width - 1] + "…"


def units(explanation: Explanation) -> str:
    return UNITS.get(explanation.output, explanation.output)


def method_name(explanation: Explanation) -> str:
    return _METHODS.get(explanation.record.method, explanation.record.method.replace("_", " ").capitalize())


def feature_label(explanation: Explanation, feature: int) -> str:
    name = printable(explanation.feature_names[feature], 28)
    is_region = explanation.segments is not None and name not in explanation.record.masking.get("properties", ())
    return f"region {name}" if is_region else name


def headline(explanation: Explanation, row: int) -> str:
    name = printable(explanation.target_names[row], 48)
    value = float(explanation.prediction[row])
    return f"{name}: {value:.4g}" if name == units(explanation) else f"{name}: {units(explanation)} {value:.4g}"


def quality(explanation: Explanation, row: int) -> str:
    """How far one target's values can be trusted."""
    parts = []
    if (error := explanation.relative_error) is not None and explanation.record.stop != "enumerated":
        parts.append(f"sampling error {float(error[row]):.0%}" if error[row] >= 0.01 else "sampling error under 1%")
        parts.append(f"top {explanation.settled(explanation.targets[row])} settled")
    if explanation.fidelity is not None:
        fidelity = float(explanation.fidelity[row])
        parts.append(f"fidelity {fidelity:.2f}" if fidelity >= 0 else "fidelity below 0: features act together")
    return ", ".join(parts)


def provenance(explanation: Explanation) -> str:
    record = explanation.record
    missed = record.stop == "budget" and record.tolerance is not None
    stop = "budget spent before the tolerance was met" if missed else _STOPS[record.stop]
    size = f"{explanation.values.shape[1]} features, {explanation.n_evals:,} model calls"
    return f"{method_name(explanation)}, {size}" + (f" ({stop})" if explanation.pixel_values is None else "")


def describe(explanation: Explanation, k: int = 5, most_targets: int = 5) -> str:
    lines = [f"Explanation: {provenance(explanation)}"]
    for row, target in enumerate(explanation.targets[:most_targets]):
        lines.append(f"{headline(explanation, row)} (base {float(explanation.base[row]):.4g})")
        top = explanation.top(k, target)
        labels = [feature_label(explanation, feature.feature) for feature in top]
        for label, feature in zip(labels, top, strict=True):
            margin = f" ± {Z95 * feature.stderr:.2g}" if feature.stderr else ""
            lines.append(f"  {label:<{max(map(len, labels))}}  {feature.value:+#.3g}{margin}")
        if summary := quality(explanation, row):
            lines.append(f"  {summary}")
    if len(explanation.targets) > most_targets:
        lines.append(f"and {len(explanation.targets) - most_targets} more targets")
    return "\n".join(lines)
