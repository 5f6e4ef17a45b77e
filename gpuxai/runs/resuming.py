"""Deciding what a run has left to do, and refusing to mix its results with those of another model or options."""

import hashlib
from dataclasses import replace
from typing import Any

import torch

from gpuxai.core.targets import Target
from gpuxai.engine.options import HALF_DTYPES
from gpuxai.explainers.explainer import Explainer
from gpuxai.explainers.request import Request
from gpuxai.io import storage
from gpuxai.runs import rounding
from gpuxai.runs.differences import differences
from gpuxai.runs.inputs import Inputs
from gpuxai.runs.recheck import Finished, Recheck, names_to_recheck
from gpuxai.runs.settings import describe, method_fingerprint
from gpuxai.runs.store import Store

# What is stored for a model that shows no weights. Format 1 may hold the digest of nothing.
_NO_WEIGHTS = (None, hashlib.sha256().hexdigest()[:16])


class Resumption:
    """One call of `run`, which may find its folder empty or partly done. Making it calls the model on `reference`."""

    def __init__(self, explainer: Explainer, request: Request, target: Target, store: Store, reference: Any) -> None:
        self._explainer = explainer
        self._request = request
        self._store = store
        self._reference = reference
        self._settings = describe(explainer, request, target, reference)

    def pending_names(self, inputs: Inputs, names: list[str], redo_changed: bool) -> list[str]:
        """Make the store ready for writing, and give the names that are still to be explained."""
        store = self._store
        done, failures = store.scan() if store.settings() else ({}, {})
        changed = []
        if done:  # until something is finished there is nothing to contradict, and a mistaken option can be mended
            changed = self._check_finished(inputs, names, done, redo_changed)

        store.begin(None if done else self._settings)
        for name in changed:
            store.path(name).unlink()
            del done[name]
        for name in failures.keys() - set(names):  # the input has been taken away
            store.forget_failure(name)
        return [name for name in names if name not in done]

    def _check_finished(self, inputs: Inputs, names: list[str], done: dict[str, Any], redo_changed: bool) -> list[str]:
        """Raise if this call cannot go on from the finished items. Give the names of those that have changed."""
        folder = str(self._store.folder)
        allowed_rounding = self.check_settings()
        if done.keys().isdisjoint(names):
            raise ValueError(f"{folder!r} holds the results of other {inputs.unit}s. Use another folder.")
        changed = [name for name in names if name in done and inputs.has_changed(done[name])]
        if changed and not redo_changed:
            raise ValueError(
                f"{len(changed)} of the {inputs.unit}s differ from those in {folder!r}, first {changed[0]!r}. "
                "Use another folder for the results, or replace theirs with --redo-changed (redo_changed=True)."
            )

        unchanged = sorted(done.keys() & set(names) - set(changed))
        items = []
        features = self._explainer.masker(self._reference, self._request.method).features
        for name in names_to_recheck(unchanged, features):
            items.append(Finished(name, inputs.fetch(name), storage.read(self._store.path(name), pictures=False)))
        recheck = Recheck(self._explainer, self._request, self._settings["target"], allowed_rounding)
        difference = recheck.difference(items)
        if difference is not None:
            raise self._made_otherwise(difference)
        return changed

    def check_settings(self) -> float:
        """Raise unless the stored settings are these. Give how far rounding may have moved the model's scores."""
        stored = self._store.settings()
        if stored is None:
            raise FileNotFoundError(
                f"This process cannot see {str(self._store.folder)!r}. Put it on a disk that all machines share."
            )
        current = self._comparable_with(stored)
        changes = differences(stored, current, self._request.method, self._explainer.adapter.output)
        if changes:
            raise self._made_otherwise("; ".join(changes))
        allowed_rounding: float = current["rounding"]
        return allowed_rounding

    def _comparable_with(self, stored: dict[str, Any]) -> dict[str, Any]:
        """These settings, with the coarser rounding of the two, and with no trace of what is free to differ."""
        current = dict(self._settings)
        stored_rounding = stored.get("rounding", rounding.on_device(stored["device"]))
        current["rounding"] = max(current["rounding"], stored_rounding)

        if stored["weights"] in _NO_WEIGHTS or current["weights"] is None:
            del current["weights"]
        elif stored["weights"] != current["weights"]:
            # They may be the same weights in another type, as those of a 16-bit checkpoint that is run in float32.
            for dtype in (*HALF_DTYPES.values(), torch.float32, torch.float64):
                if self._explainer.adapter.digest(dtype) == stored["weights"]:
                    del current["weights"]
                    if dtype in HALF_DTYPES.values():
                        current["rounding"] = rounding.SIXTEEN_BITS
                    break

        if "method_values" in stored and stored["budget"] != current["budget"]:
            current.pop("method_values", None)
            with_stored_budget = replace(self._request, budget=stored["budget"])
            current |= method_fingerprint(self._explainer, with_stored_budget, self._reference)
        # A run without hidden scores may hold one column for a binary classifier. Its finished items will tell.
        if "hidden_scores" not in stored and len(stored["scores"]) + 1 == len(current["scores"]):
            del current["scores"]
        return current

    def _made_otherwise(self, how: str) -> ValueError:
        return ValueError(
            f"{str(self._store.folder)!r} holds a run made otherwise: {how}. "
            "Resume it with the same model and options, or use another folder."
        )
