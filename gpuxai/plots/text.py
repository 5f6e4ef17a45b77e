"""Explanations in words."""

import itertools
from collections.abc import Iterable, Sequence

from gpuxai.core.explanation import Z95, Explanation, Feature, Text
from gpuxai.core.game_function import CUSTOM_ESTIMATOR

POOR_FIDELITY = 0.5
UNITS = {"raw": "output", "sigmoid": "probability", "log_odds": "log-odds"}
_METHODS = {"shap": "SHAP", "lime": "LIME", "rise": "RISE", "gradcam": "Grad-CAM", "lrp": "LRP", "tree": "TreeSHAP"}
# For the methods whose values are not a change of the output that the feature brings about.
_VALUE_LABELS = {
    "gradcam": "Grad-CAM activation in the region\n(arbitrary units)",
    "lrp": "relevance to {units}",
    "occlusion": "mean fall in {units} when hidden",
    "rise": "{units} above its mean when kept",
    "anchors": "gain in {units}",
}
_STOPS = {"enumerated": "exact", "tolerance": "tolerance met", "budget": "budget spent"}
_JOINERS = "\u200c\u200d"  # of zero width, so not "printable", but part of emoji and of several scripts
_MOST_TARGETS = 6  # in a figure or a notebook
_LABEL_WIDTH = 48
_REGION_LABEL_WIDTH = 28  # the bars share their row with two pictures
_RANKED_NAME_WIDTH = 160
_LEAST_MOVEMENT = 0.01  # of a probability, by all features together, below which the reader is cautioned
_ROUNDING = 1e-9  # of the greatest value: what a linear solve leaves of an exact zero


def printable(text: str, width: int) -> str:
    """A user's text on one line, without control characters, cut to `width`."""
    text = "".join(map(_escaped, text))
    if len(text) > width:
        return text[: width - 1] + "…"
    return text


def _escaped(char: str) -> str:
    if char.isprintable() or char in _JOINERS:
        return char
    return repr(char)[1:-1]


def joined(separator: str, parts: Iterable[str]) -> str:
    """The parts that are not empty."""
    return separator.join(part for part in parts if part)


def shown_rows(explanation: Explanation) -> range:
    """The targets that a view of all of them has room for."""
    return range(min(len(explanation.targets), _MOST_TARGETS))


def units(explanation: Explanation) -> str:
    """Those of the prediction."""
    return UNITS.get(explanation.output, explanation.output)


def value_units(explanation: Explanation) -> str:
    """Those of the features' values."""
    if explanation.rule is not None:
        return "precision"
    return units(explanation)


def value_label(explanation: Explanation) -> str:
    """What the features' values measure, for an axis."""
    label = _VALUE_LABELS.get(explanation.record.method, "effect on {units}")
    if explanation.record.estimator == CUSTOM_ESTIMATOR:
        label = "attribution of {units}"  # only its author knows the scale of a user's method
    return label.format(units=value_units(explanation))


def is_unsigned(explanation: Explanation) -> bool:
    """Whether the method cuts off all that speaks against the target, so that no value is negative."""
    return explanation.record.method == "gradcam"


def method_name(explanation: Explanation) -> str:
    """As a title: "integrated_gradients" is "Integrated gradients". A name with capitals, as of a class, is kept."""
    name = explanation.record.method
    if name in _METHODS:
        return _METHODS[name]
    if name.islower():
        return name.replace("_", " ").capitalize()
    return name


def number(value: float, digits: int = 4) -> str:
    """To so many digits, or to the last whole one."""
    if 10 ** (digits - 1) <= abs(value) < 1e15:
        return f"{value:.0f}"
    return f"{value:.{digits}g}"


def stated(name: str, value: object) -> str:
    """A column and its value, such as "age = 43"."""
    if value is None:
        return f"{name} is missing"
    if type(value) is float:
        return f"{name} = {number(value)}"
    return f"{name} = {value}"


def feature_label(explanation: Explanation, feature: int) -> str:
    width = _LABEL_WIDTH if explanation.segments is None else _REGION_LABEL_WIDTH
    return printable(explanation.labels[feature], width)


def unread(explanation: Explanation) -> str:
    """What part of a text the model did not read, if any."""
    if not isinstance(explanation.input, Text):
        return ""
    length = len(explanation.input.text)
    start, stop = explanation.input.read
    n_unread = length - (stop - start)
    if not n_unread:
        return ""
    return f"{n_unread:,} of {length:,} characters unread"


def is_bare_index(name: str) -> bool:
    """Whether a class's name is only a number, which needs the word "class" before it."""
    return name.lstrip("-").isdigit()


def class_name(name: str) -> str:
    if is_bare_index(name):
        return f"class {name}"
    return printable(name, _LABEL_WIDTH)


def headline(explanation: Explanation, row: int) -> str:
    """A target and its prediction."""
    name = class_name(explanation.target_names[row])
    prediction = number(float(explanation.prediction[row]))
    if name == units(explanation):
        return f"{name}: {prediction}"
    return f"{name}: {units(explanation)} {prediction}"


def quality(explanation: Explanation, row: int) -> str:
    """How far one target's values can be trusted."""
    parts = []
    errors = explanation.relative_error
    if errors is not None and explanation.record.stop != "enumerated":
        if errors[row] >= 0.01:
            parts.append(f"sampling error {float(errors[row]):.0%}")
        else:
            parts.append("sampling error under 1%")
        parts.append(f"top {explanation.settled(explanation.targets[row])} settled")
    if explanation.fidelity is not None:
        fidelity = float(explanation.fidelity[row])
        if fidelity >= 0:
            parts.append(f"fidelity {fidelity:.2f}")
        else:
            parts.append("fidelity below 0")
    return ", ".join(parts)


def caution(explanation: Explanation, row: int) -> str:
    """What a reader of the bars alone would miss."""
    rule = explanation.rule
    if rule is not None and not rule.found:
        return f"No rule reached a precision of {rule.wanted:.0%} within the budget. This is the best found."
    if rule is not None and not rule.features:
        return "This holds whatever is hidden. If the model is a regressor, pass Anchors(margin=...)."
    # Small values from a user's own method need not mean that hiding moves little.
    if explanation.record.estimator != CUSTOM_ESTIMATOR and _is_saturated(explanation, row):
        return "Hiding barely moves this probability. Try another fill or background, or output='log_odds'."
    if explanation.fidelity is None or explanation.fidelity[row] >= POOR_FIDELITY or not explanation.values[row].any():
        return ""
    share = max(0.0, float(explanation.fidelity[row]))
    return f"Poor fit: one value per feature describes {share:.0%} of what the model does around this input."


def _values_come_from_masks(explanation: Explanation) -> bool:
    """Not from gradients, nor from the search for a rule."""
    return explanation.pixel_values is None and explanation.rule is None


def _is_saturated(explanation: Explanation, row: int) -> bool:
    """Whether the class stays likely whatever is hidden."""
    if not _values_come_from_masks(explanation) or units(explanation) != "probability":
        return False
    movement = explanation.values[row].abs().sum()
    return bool(explanation.prediction[row] > 0.5 and 0 < movement < _LEAST_MOVEMENT)


def findings(explanation: Explanation, row: int) -> list[str]:
    """A rule, interactions and a local tree, as lines."""
    lines = []
    rule = explanation.rule
    if rule is not None:
        premise = _conjunction(explanation, rule.conditions)
        if rule.features:
            premise = f"IF {premise}"
        lines.append(f"{premise} THEN {class_name(rule.outcome)}")
        lines.append(f"precision {rule.precision:.1%} (at least {rule.bound:.1%}), coverage {100 * rule.coverage:.3g}%")
    if explanation.interactions is not None:
        pairs = explanation.interactions[row]
        rows = [(_conjunction(explanation, pair.conditions), pair.value, Z95 * pair.stderr) for pair in pairs]
        if rows:
            lines += ["together, beyond their own effects:", *ranking(rows).splitlines()]
        else:
            lines.append("no pair stands out")
    if explanation.trees is not None:
        leaves, fidelity = explanation.trees[row]
        rows = [(_conjunction(explanation, leaf.conditions, leaf.kept), leaf.value, 0.0) for leaf in leaves]
        notes = [f"{leaf.share:.0%} of the weight" for leaf in leaves]
        lines += [f"local tree, fidelity {fidelity:.2f}:", *ranking(rows, notes).splitlines()]
    return lines


def _conjunction(explanation: Explanation, conditions: Sequence[str], kept: Sequence[bool] = ()) -> str:
    """Such as "age > 41 and not town = Bonn". Without `kept`, every condition holds."""
    terms = []
    for condition, is_kept in itertools.zip_longest(conditions, kept, fillvalue=True):
        term = printable(str(condition), _LABEL_WIDTH)
        if isinstance(explanation.input, Text):
            term = f'"{term}"'
        if not is_kept:
            term = f"not {term}"
        terms.append(term)
    return " and ".join(terms) or "always"


def provenance(explanation: Explanation) -> str:
    """The method, and the work that it did."""
    work = f"{explanation.values.shape[1]} features, {explanation.n_evals:,} model calls"
    reason = _why_it_stopped(explanation)
    if reason:
        work += f" ({reason})"
    return joined(", ", [method_name(explanation) + _layer(explanation), work, unread(explanation)])


def _layer(explanation: Explanation) -> str:
    layer = explanation.record.options.get("layer")
    if explanation.record.method != "gradcam" or not layer:
        return ""
    return f" at {printable(layer, _LABEL_WIDTH)}"


def _why_it_stopped(explanation: Explanation) -> str:
    record = explanation.record
    if not _values_come_from_masks(explanation):
        return ""
    if record.stop == "budget" and record.estimator == CUSTOM_ESTIMATOR:
        return ""  # a user's method makes as many calls as it likes
    if record.stop == "budget" and record.tolerance is not None:
        return "budget spent before the tolerance was met"
    return _STOPS[record.stop]


def footer(explanation: Explanation, row: int) -> str:
    """The last line of a figure or a highlighted text."""
    return joined("; ", [provenance(explanation), quality(explanation, row)])


def ranking(rows: Sequence[tuple[str, float, float]], notes: Sequence[str] | None = None) -> str:
    """Names, values and 95% margins, as indented lines."""
    negligible = _ROUNDING * max((abs(value) for _, value, _ in rows), default=0)
    columns = [
        [printable(name, _RANKED_NAME_WIDTH) for name, _, _ in rows],
        [_with_margin(value, margin, negligible) for _, value, margin in rows],
    ]
    if notes:
        columns.append(list(notes))
    lines = zip(*map(_padded, columns), strict=True)
    return "\n".join("  ".join(["", *cells]).rstrip() for cells in lines)


def _with_margin(value: float, margin: float, negligible: float) -> str:
    if abs(value) <= negligible:
        value = 0.0
    if margin > negligible:
        return f"{value:+#.3g} ± {margin:.2g}"
    return f"{value:+#.3g}"


def _padded(cells: Sequence[str]) -> list[str]:
    width = max(map(len, cells), default=0)
    return [cell.ljust(width) for cell in cells]


def describe(explanation: Explanation, k: int = 5, most_targets: int = 5) -> str:
    """What printing an explanation shows."""
    lines = [f"Explanation: {provenance(explanation)}"]
    for row, target in enumerate(explanation.targets[:most_targets]):
        if explanation.rule is None:
            lines.append(f"{headline(explanation, row)} (base {number(float(explanation.base[row]))})")
            top = explanation.top(k, target)
            rows = [(feature_label(explanation, entry.feature), entry.value, margin_of(entry)) for entry in top]
            lines.append(ranking(rows))
        else:
            lines.append(headline(explanation, row))
        notes = [quality(explanation, row), caution(explanation, row), *findings(explanation, row)]
        lines += [f"  {note}" for note in notes if note]
    if len(explanation.targets) > most_targets:
        lines.append(f"and {len(explanation.targets) - most_targets} more targets")
    return "\n".join(lines)


def margin_of(feature: Feature) -> float:
    """Half the width of its 95% interval, or zero if it has none."""
    return Z95 * (feature.stderr or 0)
