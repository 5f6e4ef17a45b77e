"""The Python in the docs runs, with a tiny model in place of each download."""

import inspect
import re
from pathlib import Path

import pytest

import gpuxai
from tests import models

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs_and_links_lead_somewhere(page, photo, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpuxai.ImageExplainer, "from_pretrained", lambda name: models.explainer())
    monkeypatch.setattr(gpuxai.TextExplainer, "from_pretrained", lambda name: gpuxai.TextExplainer(models.sentiment))
    (tmp_path / "photos").mkdir()
    for name in ("cat.jpg", "photos/cat.jpg"):
        photo.save(name)
    explainer, (model, transform) = models.explainer(), models.pair()
    names = {"gpuxai": gpuxai, "explainer": explainer, "model": model, "transform": transform, "dataset": [(photo, 1)]}
    names |= {"names": ["tabby", "b", "c", "d"], "explanation": explainer.explain(photo)}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    if page.name == "extending.md":
        for name in ("bands", "falls", "gains"):
            assert names[name].values[0].tolist() == pytest.approx([0, 0.8, 0], abs=1e-4)
        assert names["gains"].record.options == {"keep": 0.8}


def test_the_reference_has_every_public_name_with_arguments_that_exist():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in gpuxai.__all__ if not re.search(rf"`{name}\b", text)] == []
    for name, arguments in re.findall(r"`(\w+)\((.*?)\)`", text):
        if name in gpuxai.__all__:
            assert set(re.findall(r"\w+", arguments)) <= set(inspect.signature(getattr(gpuxai, name)).parameters), name
