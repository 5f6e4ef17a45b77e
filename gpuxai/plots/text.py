"""Explanations in words."""

import itertools
from collections.abc import Sequence

from gpuxai.core.explanation import Z95, Explanation, Text

POOR_FIDELITY = 0.5
UNITS = {"raw": "output", "sigmoid": "probability", "log_odds": "log-odds"}
_METHODS = {"shap": "SHAP", "lime": "LIME", "rise": "RISE", "gradcam": "Grad-CAM", "lrp": "LRP", "tree": "TreeSHAP"}
_STOPS = {"enumerated": "exact", "tolerance": "tolerance met", "budget": "budget spent"}


def printable(text: str, width: int) -> str:
    """A user's text on one line, without control characters, cut to `width`."""
    text = "".join(char if char.isprintable() or char in "\u200c\u200d" else repr(char)[1:-1] for char in text)
    return text if len(text) <= width else text[: width - 1] + "…"


def units(explanation: Explanation) -> str:
    return UNITS.get(explanation.output, explanation.output)


def value_units(explanation: Explanation) -> str:
    return "precision" if explanation.rule else units(explanation)


def method_name(explanation: Explanation) -> str:
    return _METHODS.get(explanation.record.method, explanation.record.method.replace("_", " ").capitalize())


def number(value: float, digits: int = 4) -> str:
    """To so many digits, or to the last whole one."""
    return f"{value:.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"


def stated(name: str, value: object) -> str:
    """A column and its value."""
    return f"{name} is missing" if value is None else f"{name} = {number(value) if type(value) is float else value}"


def feature_label(explanation: Explanation, feature: int) -> str:
    return printable(explanation.labels[feature], 28 if explanation.segments is not None else 48)


def unread(explanation: Explanation) -> str:
    """What part of a text the model did not read, if any."""
    shown = explanation.input
    if not isinstance(shown, Text) or not (count := len(shown.text) - (shown.read[1] - shown.read[0])):
        return ""
    return f"{count:,} of {len(shown.text):,} characters unread"


def class_name(name: str) -> str:
    return f"class {name}" if name.lstrip("-").isdigit() else printable(name, 48)


def headline(explanation: Explanation, row: int) -> str:
    name = class_name(explanation.target_names[row])
    value = float(explanation.prediction[row])
    return f"{name}: {number(value)}" if name == units(explanation) else f"{name}: {units(explanation)} {number(value)}"


def quality(explanation: Explanation, row: int) -> str:
    """How far one target's values can be trusted."""
    parts = []
    if (error := explanation.relative_error) is not None and explanation.record.stop != "enumerated":
        parts.append(f"sampling error {float(error[row]):.0%}" if error[row] >= 0.01 else "sampling error under 1%")
        parts.append(f"top {explanation.settled(explanation.targets[row])} settled")
    if explanation.fidelity is not None:
        fidelity = float(explanation.fidelity[row])
        parts.append(f"fidelity {fidelity:.2f}" if fidelity >= 0 else "fidelity below 0")
    return ", ".join(parts)


def caution(explanation: Explanation, row: int) -> str:
    """What a reader of the bars alone would miss."""
    if explanation.rule is not None and not explanation.rule.found:
        return (
            f"No rule reached a precision of {explanation.rule.wanted:.0%} within the budget. This is the best found."
        )
    if explanation.rule is not None and not explanation.rule.features:
        return "This holds whatever is hidden. If the model is a regressor, pass Anchors(margin=...)."
    hides = explanation.pixel_values is None and explanation.rule is None and units(explanation) == "probability"
    if hides and explanation.prediction[row] > 0.5 and 0 < explanation.values[row].abs().sum() < 0.01:
        return "Hiding barely moves this probability. Try another fill or background, or output='log_odds'."
    if explanation.fidelity is None or explanation.fidelity[row] >= POOR_FIDELITY or not explanation.values[row].any():
        return ""
    share = max(0.0, float(explanation.fidelity[row]))
    return f"Poor fit: one value per feature describes {share:.0%} of what the model does around this input."


def findings(explanation: Explanation, row: int) -> list[str]:
    """A rule, interactions and a local tree, as lines."""

    def joined(conditions: Sequence[str], kept: Sequence[bool] = ()) -> str:
        names = [printable(one, 48) for one in conditions]
        names = [f'"{name}"' for name in names] if isinstance(explanation.input, Text) else names
        signed = itertools.zip_longest(names, kept, fillvalue=True)
        return " and ".join(str(name) if is_kept else f"not {name}" for name, is_kept in signed) or "always"

    lines = []
    if rule := explanation.rule:
        lines.append("IF " * bool(rule.features) + f"{joined(rule.conditions)} THEN {class_name(rule.outcome)}")
        lines.append(f"precision {rule.precision:.1%} (at least {rule.bound:.1%}), coverage {100 * rule.coverage:.3g}%")
    if explanation.interactions is not None:
        pairs = [(joined(one.conditions), one.value, Z95 * one.stderr) for one in explanation.interactions[row]]
        lines += (
            ["together, beyond their own effects:", *ranking(pairs).splitlines()] if pairs else ["no pair stands out"]
        )
    if explanation.trees is not None:
        leaves, fidelity = explanation.trees[row]
        rows = [(joined(leaf.conditions, leaf.kept), leaf.value, 0.0) for leaf in leaves]
        notes = [f"{leaf.share:.0%} of the weight" for leaf in leaves]
        lines += [f"local tree, fidelity {fidelity:.2f}:", *ranking(rows, notes).splitlines()]
    return lines


def provenance(explanation: Explanation) -> str:
    record = explanation.record
    missed = record.stop == "budget" and record.tolerance is not None
    stop = "budget spent before the tolerance was met" if missed else _STOPS[record.stop]
    size = f"{explanation.values.shape[1]} features, {explanation.n_evals:,} model calls"
    size += f" ({stop})" if explanation.pixel_values is None and explanation.rule is None else ""
    return ", ".join(filter(None, [method_name(explanation), size, unread(explanation)]))


def ranking(rows: Sequence[tuple[str, float, float]], notes: Sequence[str] | None = None) -> str:
    """Names, values and 95% margins, as indented lines."""
    names = [printable(name, 160) for name, _, _ in rows]
    dust = 1e-9 * max((abs(value) for _, value, _ in rows), default=0)  # what the solve leaves of an exact zero
    numbers = [
        f"{value * (abs(value) > dust) + 0:+#.3g}" + f" ± {margin:.2g}" * (margin > dust) for _, value, margin in rows
    ]
    columns = [[cell.ljust(max(map(len, column))) for cell in column] for column in (names, numbers, notes) if column]
    return "\n".join("  ".join(["", *cells]).rstrip() for cells in zip(*columns, strict=True))


def describe(explanation: Explanation, k: int = 5, most_targets: int = 5) -> str:
    lines = [f"Explanation: {provenance(explanation)}"]
    for row, target in enumerate(explanation.targets[:most_targets]):
        lines.append(headline(explanation, row))
        if explanation.rule is None:
            lines[-1] += f" (base {number(float(explanation.base[row]))})"
            top = explanation.top(k, target)
            lines.append(
                ranking([(feature_label(explanation, f.feature), f.value, Z95 * (f.stderr or 0)) for f in top])
            )
        notes = [quality(explanation, row), caution(explanation, row), *findings(explanation, row)]
        lines += [f"  {note}" for note in notes if note]
    if len(explanation.targets) > most_targets:
        lines.append(f"and {len(explanation.targets) - most_targets} more targets")
    return "\n".join(lines)
