"""The commands, and what importing the package does."""

import os
import subprocess
import sys
import warnings

import pytest
from PIL import Image

from gpuxai.cli import main


@pytest.fixture
def command(monkeypatch, tmp_path, photo, capsys):
    """Runs gpuxai in a folder that holds cat.png. Returns the exit status or error line, and what was printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.formatwarning", warnings.formatwarning)
    photo.save("cat.png")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["gpuxai", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return run


def test_explain_prints_and_draws(command):
    status, printed = command(
        "explain cat.png --model tests.models:pair --method lime --target 1 --target 3 --n-segments 9"
    )
    assert status == 0
    assert "LIME" in printed
    assert "class 3: probability" in printed
    assert Image.open("cat-lime.png").height > 800


@pytest.mark.hub
def test_demo_finds_the_cat(command):
    status, printed = command("demo --budget 120")
    assert status == 0
    assert "cat: probability" in printed
    assert Image.open("gpuxai-demo.png").width > 1000


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("dog.png --model tests.models:pair", "no file 'dog.png'"),
        ("cat.png --model nonsense", "Name a model as"),
        ("cat.png --model tests.models:absent", "no function 'absent'"),
        ("cat.png --model tests.models:explainer --fill blur", "not by --fill"),
        ("cat.png --model tests.models:explainer --target e", "No class is named 'e'"),
        ("cat.png --model tests.models:explainer --budget 3", "the least is 20"),
        ("cat.png --model tests.models:pair --device cuda:99", "not available"),
        ("cat.png --model nonsense --out cat.png", "would overwrite"),
        ("cat.png --model nonsense --out a.doc", "End it in .png"),
        ("cat.png --model nonsense --out nowhere/a.png", "existing folder"),
        ("cat.png --model nonsense --method shapp", "method must be"),
    ],
)
def test_errors_are_one_line(command, line, cause):
    status, _ = command(f"explain {line}")
    assert status.startswith("error: ")
    assert cause in status
    assert "\n" not in status


def test_help_needs_no_torch():
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "gpuxai", "--help"], capture_output=True, text=True)
    assert "demo" in run.stdout
    assert "torch" not in run.stderr


def test_importing_is_light_and_changes_no_setting():
    script = """
import sys, torch
from PIL import Image
settings = lambda: (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark,
                    torch.get_float32_matmul_precision(), Image.MAX_IMAGE_PIXELS)
before, loaded = settings(), set(sys.modules)
from gpuxai import *
assert settings() == before
print({"matplotlib", "timm", "captum", "pandas", "triton", "scipy"} & set(sys.modules) - loaded)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == "set()"


def test_run_and_report(command, tmp_path):
    line = "run . --model tests.models:explainer --out results"
    assert command(line) == (0, "1 explained, 0 failed. See them with: gpuxai report results\n")
    (tmp_path / "bad.jpg").write_text("text")
    assert command(line)[0] == 3
    assert "seed was 0" in command(f"{line} --seed 1")[0]
    assert command("report results")[0] == 0
    assert "bad.jpg" in (tmp_path / "results/report.html").read_text(encoding="utf-8")


def test_compare(command, tmp_path):
    status, printed = command("compare . --model tests.models:explainer --methods shap,partition,gradcam")
    assert status == 0
    assert [line.split()[0] for line in printed.splitlines()] == [
        "method",
        "shap",
        "partition",
        "gradcam",
        "random",
        "Wrote",
    ]
    assert (tmp_path / "gpuxai-compare.csv").read_text().startswith("method,deletion,insertion,stability")
    assert "would overwrite" in command("compare . --model nonsense --out cat.png")[0]
