"""Folder runs: resuming, failures, several processes, and the report."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from torch.testing import assert_close
from torchvision import transforms

import gpuxai
from gpuxai.engine.runners import Runners
from tests import models

PLAIN = gpuxai.Shap(estimator="regression")
HOSTILE = "<img src=x onerror=alert(1)><!--<script>.png"


def fill_folder(folder, photo, names):
    for turn, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        photo.rotate(7 * turn).save(folder / name, "PNG")
    return folder


@pytest.fixture
def folder(tmp_path, photo):
    return fill_folder(tmp_path / "images", photo, ["a.png", "b.JPG", "sub/a.png", HOSTILE])


def run(folder, explainer=None, **options):
    return gpuxai.run(
        explainer or models.explainer(), folder, folder.parent / "out", **({"method": PLAIN, "budget": 64} | options)
    )


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in (folder.parent / "out").glob("explanations/*/*")}


def test_results_equal_explain_and_only_images_are_items(folder):
    for name in (".hidden.png", "._a.png", ".cache/a.png", "notes.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("no image")
    (folder / "sub/loop").symlink_to(folder)
    result = run(folder, target="b")
    assert (list(result), result.failures) == ([HOSTILE, "a.png", "b.JPG", "sub/a.png"], {})
    for row, (name, saved) in zip(result.summary(), gpuxai.open_run(result.folder).items(), strict=True):
        assert_close(saved.values, models.explainer().explain(folder / name, PLAIN, target="b", budget=64).values)
        assert (row.name, row.target, row.predicted) == (name, "b", saved.predicted.name)
    assert result.to_frame().loc["a.png", "prediction"] == result["a.png"].prediction.item()


def test_resuming_does_only_what_is_missing_or_failed(folder, photo):
    (folder / "bad.jpg").write_text("text")
    (folder / "gone.jpg").symlink_to("nowhere")
    first = run(folder)
    assert (len(first), list(first.failures)) == (4, ["bad.jpg", "gone.jpg"])
    with pytest.raises(KeyError, match="not an image"):
        first["bad.jpg"]
    before = stamps(folder)
    fill_folder(folder, photo, ["bad.jpg", "new.png"])
    (folder / "gone.jpg").unlink()
    os.utime(folder / "a.png")
    second = run(folder)
    assert (len(second), second.failures) == (6, {})
    assert before.items() < stamps(folder).items()


def test_a_damaged_result_is_listed_and_redone(folder):
    expected = dict(run(folder))
    path = next(iter(stamps(folder)))
    path.write_bytes(path.read_bytes()[:-9])
    damaged = gpuxai.open_run(folder.parent / "out")
    assert (len(damaged), len(damaged.failures)) == (3, 1)
    mended = run(folder)
    assert not mended.failures
    assert_close(
        {name: one.values for name, one in mended.items()}, {name: one.values for name, one in expected.items()}
    )


def other(model=None, preprocess=None, **options):
    net, transform = models.pair()
    defaults = {"segments": "grid", "n_segments": 9, "class_names": ["a", "b", "c<i>", "d"]}
    return gpuxai.ImageExplainer(model(net) if model else net, preprocess or transform, **(defaults | options))


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        (lambda: {"seed": 1}, "seed was 0, and is now 1"),
        (lambda: {"method": "lime"}, "method was 'shap'"),
        (lambda: {"target": 0}, "target was None"),
        (lambda: {"explainer": other(fill="blur")}, "fill was 'auto'"),
        (lambda: {"explainer": other(lambda net: models.pair(seed=1)[0])}, "other weights"),
        (lambda: {"explainer": other(lambda net: torch.nn.Sequential(net, torch.nn.Softmax(1)))}, "other scores"),
        (
            lambda: {
                "explainer": other(preprocess=transforms.Compose([transforms.CenterCrop(16), transforms.ToTensor()]))
            },
            "preprocessing",
        ),
    ],
)
def test_resuming_otherwise_is_refused_by_name(folder, options, difference):
    run(folder)
    before = stamps(folder)
    with pytest.raises(ValueError, match=difference):
        run(folder, **options())
    assert len(run(folder, other(batch_size=5))) == 4
    assert stamps(folder) == before


def test_a_changed_image_is_not_overwritten_unasked(folder, photo):
    old = run(folder)["a.png"].values
    photo.rotate(90).save(folder / "a.png")
    with pytest.raises(ValueError, match=r"first 'a\.png'"):
        run(folder)
    assert not torch.equal(run(folder, redo_changed=True)["a.png"].values, old)


def test_faults_that_every_image_would_meet_stop_the_run_and_can_be_mended(folder):
    with pytest.raises(ValueError, match="No class is named"):
        run(folder, target="zebra")
    assert len(run(folder, budget=4).failures) == 4
    assert not run(folder).failures


def test_a_full_disk_loses_nothing_finished(folder, monkeypatch):
    def fsync(descriptor):
        if len(stamps(folder)) == 2:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="No space left"):
            run(folder)
    partial = gpuxai.open_run(folder.parent / "out")
    assert (len(partial.summary()), partial.failures) == (2, {})
    assert len(run(folder)) == 4


def test_wrong_folders_are_refused(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    for path, message in [
        (tmp_path / "absent", "no folder"),
        (tmp_path / "empty", "no images"),
        (folder / "a.png", "one image"),
    ]:
        with pytest.raises(OSError, match=message):
            run(path)
    with pytest.raises(FileNotFoundError, match="holds no run"):
        gpuxai.open_run(folder)


def torchrun(processes, folder, out, **environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node {processes} --master-addr 127.0.0.1 --master-port {port}"
    command = f"{launcher} -m gpuxai run {folder} --model tests.models:announced --out {out} --workers 0"
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(
        [sys.executable, *command.split()], env=os.environ | environment, stderr=subprocess.PIPE, text=True
    )


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback interface")
def test_two_ranks_share_a_run_and_survive_the_death_of_one(tmp_path, photo):
    folder, out = fill_folder(tmp_path / "images", photo, [f"{n}.png" for n in range(12)]), tmp_path / "shared"
    with torchrun(2, folder, out, ANNOUNCE=str(tmp_path), STALL_RANK="1") as first:
        deadline = time.monotonic() + 120
        while len(list(out.glob("explanations/*/*"))) < 7 and first.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        os.kill(int((tmp_path / "rank-1").read_text()), signal.SIGKILL)
        first.communicate(timeout=120)
    assert first.returncode != 0
    assert 7 <= len(gpuxai.open_run(out)) < 12

    with torchrun(3, folder, out, ANNOUNCE=str(tmp_path)) as second:
        errors = second.communicate(timeout=240)[1]
    assert second.returncode == 0, errors
    resumed, unbroken = gpuxai.open_run(out), gpuxai.run(models.explainer(), folder, tmp_path / "alone")
    assert_close(
        {name: one.values for name, one in resumed.items()}, {name: one.values for name, one in unbroken.items()}
    )


def test_the_report_holds_every_item_and_names_stay_text(folder):
    (folder / "<b>.jpg").write_text("text")
    page = run(folder).report().read_text(encoding="utf-8")
    items = [json.loads(data) for data in re.findall(r'class="item">(.*?)</script>', page)]
    assert [item["name"] for item in items] == [HOSTILE, "a.png", "b.JPG", "sub/a.png"]
    assert not any(word in page for word in ("<img", "<b>", "<!--", "http:", "https:"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_draws_in_a_browser(folder, tmp_path):
    (folder / "bad.jpg").write_text("text")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", run(folder).report().as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert page.count("<figure>") == 4
    assert "<b>&lt;img src=x" in page
    assert "<li><b>bad.jpg</b>" in page


@pytest.mark.skipif(sys.platform != "linux", reason="forks workers")
def test_a_second_run_is_kept_out_and_a_killed_one_leaves_no_worker_or_lock(tmp_path, photo):
    folder = fill_folder(tmp_path / "images", photo, [f"{n}.png" for n in range(40)])
    command = f"-m gpuxai run {folder} --model tests.models:announced --out {tmp_path / 'out'} --workers 1"
    environment = {"ANNOUNCE": str(tmp_path), "RANK": "0", "STALL_RANK": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, *command.split()], env=os.environ | environment, stdout=subprocess.PIPE
    ) as first:
        try:
            while not stamps(folder) and first.poll() is None:
                time.sleep(0.05)
            with pytest.raises(OSError, match="Another run"):
                run(folder)
        finally:
            first.kill()
        first.communicate(timeout=60)  # returns only when every process that holds the pipe has ended
    with pytest.raises(ValueError, match="seed was 0"):
        run(folder, seed=1)


def test_a_file_that_changes_under_the_run_is_a_failure(folder, photo):
    explainer = models.explainer()
    explainer.model.register_forward_pre_hook(
        lambda module, args: photo.save(folder / "a.png") if len(args[0]) > 50 else None
    )
    assert "changed while" in run(folder, explainer).failures["a.png"]


def test_a_broken_link_is_a_failure_and_a_broken_model_is_not(folder):
    def broken(module, args):
        calls.append(len(args[0]))
        if max(calls) > 50:
            raise RuntimeError("device-side assert")

    (folder / "self").symlink_to("self")
    explainer, calls = models.explainer(), []
    explainer.model.register_forward_pre_hook(broken)
    with pytest.raises(RuntimeError, match="device-side"):
        run(folder, explainer)
    assert list(run(folder).failures) == ["self"]


def test_a_compiled_run_freezes_the_weights_for_that_run_only(photo, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    photo.save(tmp_path / "in" / "a.png")
    net, transform = models.pair()
    options = {"segments": "grid", "n_segments": 16, "batch_size": 32, "precision": "full"}
    explainer, frozen, freeze = gpuxai.ImageExplainer(net, transform, compile=True, **options), [], Runners._freeze
    monkeypatch.setattr(Runners, "_freeze", lambda *given: frozen.append(freeze(*given)) or frozen[-1])
    for turn in range(2):
        result = gpuxai.run(explainer, tmp_path / "in", tmp_path / str(turn), budget=100)["a.png"]
        expected = gpuxai.ImageExplainer(net, transform, **options).explain(photo, budget=100)
        torch.testing.assert_close(result.values, expected.values)
        torch.nn.init.normal_(net[-1].weight)
    assert len(frozen) == 2
    assert all(frozen)
