"""How a stored run's settings differ from the present ones, and what to pass so that they do not."""

import shlex
from typing import Any

from gpuxai.core.method import BatchedMethod, Method
from gpuxai.core.model import OUTPUTS, Output
from gpuxai.maskers.image.superpixels import ALGORITHMS
from gpuxai.maskers.text.words import SPLITTERS
from gpuxai.methods import METHODS
from gpuxai.runs import rounding

Settings = dict[str, Any]

# These change only the error, and each item records its own.
_FREE = {"budget", "tolerance", "precision", "device", "rounding"}

# How far the preprocessed input and a method's own values may differ, as shares of their size.
_TOLERANCES = {"input": 0.005, "method_values": 1e-4}
_SCORES = ("scores", "hidden_scores")

# What a change in each fingerprint means. Any other setting is an option, and is shown with its two values.
_EVIDENCE = {
    "weights": "the model has other weights",
    "input": "the preprocessing gives the model another input",
    "input_shape": "the preprocessing gives the model another input",
    "vocabulary": "the tokenizer has another vocabulary",
    "scores": "the model gives other scores",
    "hidden_scores": "the model gives other scores",
    "class_names": "the classes have other names",
    "method_values": "the method gives other values",
    "segmenter": "the segments function gives other regions",
    "background": "the background or its groups differ",
    "data_rows": "the background or its groups differ",
    "weighted": "the background or its groups differ",
}
# A change in a key brings these about, so they are no news.
_CONSEQUENCES = {
    "background_rows": {"weighted", "background"},
    "data_rows": {"background_rows"},
    "segments": {"segmenter"},
    "n_segments": {"segmenter"},
}

_COMMAND_OPTIONS = {"method", "target", "seed", "segments", "n_segments", "fill", "features", "output", "n_background"}
# The names that these options take. Any other that is stored is that of a user's function or class.
_NAMES = {"method": METHODS, "output": OUTPUTS, "features": SPLITTERS, "segments": [*ALGORITHMS, "grid"]}


def differences(stored: Settings, current: Settings, method: Method, output: Output) -> list[str]:
    """In words, with the remedy for each that an option can mend. A key that either lacks is not compared.

    `method` and `output` are the present options.
    """
    if output == stored["output"] != current["output"]:  # the remedy has been passed already
        return [f"the model's outputs were {stored['output']!r}, and the same option now gives {current['output']!r}"]
    free = _FREE | {"estimator"} if isinstance(method, BatchedMethod) else _FREE
    tolerances = _TOLERANCES | dict.fromkeys(_SCORES, current["rounding"])
    compared = [key for key in current if key in stored and key not in free]
    changed = [key for key in compared if not _same(stored[key], current[key], tolerances.get(key))]

    no_news = set().union(*(_CONSEQUENCES.get(key, ()) for key in changed))
    if "method" in changed:
        changed = ["method"]
    elif not set(changed) <= {*_SCORES, "method_values"}:
        no_news |= {*_SCORES, "method_values"}

    described = []
    for key in changed:
        if key not in no_news:
            described.append(_EVIDENCE.get(key) or _option_difference(key, stored, current, method))
    return list(dict.fromkeys(described))


def _same(stored: Any, current: Any, tolerance: float | None) -> bool:
    if tolerance is not None and isinstance(stored, list) and isinstance(current, list):
        return rounding.are_close(stored, current, tolerance)
    return bool(stored == current)


def _option_difference(key: str, stored: Settings, current: Settings, method: Method) -> str:
    return f"{key} was {stored[key]!r}, and is now {current[key]!r}, so {_remedy(key, stored, method)}"


def _remedy(key: str, stored: Settings, method: Method) -> str:
    value = stored[key]
    option = key.removeprefix("the method's ")
    if option != key or (key in method.recorded_options() and f"the method's {key}" not in stored):
        return f"give {type(method).__name__} {option}={value!r}"
    if key == "background_rows":
        return _passing("n_background", None if value == stored["data_rows"] else value)
    if key == "fill" and "max_length" in stored and value != "delete":  # a text's fill is stored as its mask token
        return f"pass fill='mask' (--fill mask), with mask_token={value!r} if that is not the default"

    is_function = key in _NAMES and value not in _NAMES[key]
    is_array = key == "fill" and str(value).startswith("tensor ")
    if is_function or is_array:
        return f"pass the same {key} as before"
    return _passing(key, value)


def _passing(option: str, value: Any) -> str:
    """How to give an option this value, in Python and, if it can be done there, on the command line."""
    flag = "--" + option.replace("_", "-")
    if value is None:
        return f"leave out {option} ({flag})" if option in _COMMAND_OPTIONS else f"leave out {option}"
    in_python = f"pass {option}={value!r}"
    words = value if option == "target" else [value]
    if option not in _COMMAND_OPTIONS or isinstance(words[0], list):
        return in_python
    return f"{in_python} ({' '.join(f'{flag} {shlex.quote(str(word))}' for word in words)})"
