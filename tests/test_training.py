import atexit
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from retina_lib.data.phantoms import grading_phantoms
from retina_lib.data.tasks import to_targets
from retina_lib.errors import Diverged, InputError
from retina_lib.methods.classifier import Classifier
from retina_lib.models.zero_shot import write_random_clip
from retina_lib.training import store as store_module
from retina_lib.training import trainer
from retina_lib.training.config import RunConfig
from retina_lib.training.devices import place
from retina_lib.training.records import Record
from retina_lib.training.step import Stepper
from retina_lib.training.store import Run, RunStore
from retina_lib.training.trainer import build_method, fit

NARROW = {"architecture": {"depths": [1, 1], "dims": [16, 32]}}
TINY = {"backbone": "test_resnet", "pretrained": False}
SEMANTIC = TINY | {"text_encoder": "random", "neck_width": 16, "attention_width": 8}
HEAD = SEMANTIC | {"tau": 0.55}
GUESSING = SEMANTIC | {"queue_length": 8, "threshold": 0.1}


@cache
def random_clip():
    """Options for a tiny image-text model, whose folder lasts as long as the process."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    write_random_clip(folder)
    return {"model": folder}


class ByMethod(dict):
    """Options by method. Those that are slow to make are functions, called when looked up."""

    def __getitem__(self, method):
        options = super().__getitem__(method)
        return options() if callable(options) else options


OPTIONS = ByMethod(
    {
        "boostlu": TINY,
        "caldnr": GUESSING,
        "classifier": NARROW,
        "clear": NARROW,
        "constant": {},
        "default": TINY | {"members": 2, "hidden": 8, "frozen": False},
        "exam-fusion": TINY | {"frames": 4},
        "exam-scan": TINY | {"frames": 4, "channels": 16},
        "hst": GUESSING | {"prototypes": 2},
        "multiheads": TINY,
        "psscreen-v1": HEAD,
        "psscreen-v2": HEAD | {"min_window": 3},
        "sarb": SEMANTIC | {"queue_length": 8, "prototypes": 2},
        "sst": GUESSING,
        "zero-shot": random_clip,
    }
)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WORKER = Path(__file__).with_name("train_worker.py")


def tiny(method, **changes):
    base = RunConfig(
        method, OPTIONS[method], 32, steps=16, batch_size=6, validations=4, schedule="cosine"
    )
    return replace(base, **changes)


@pytest.fixture(scope="module")
def data():
    return grading_phantoms(40, 32)


def same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=0, rtol=0)


def fail_at(monkeypatch, step, error=KeyboardInterrupt):
    original = Stepper.__call__

    def call(self, now, *batch):
        if now == step:
            raise error
        return original(self, now, *batch)

    monkeypatch.setattr(Stepper, "__call__", call)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["clear", "psscreen-v2"])
def test_an_interrupted_run_resumes_exactly(data, tmp_path, monkeypatch, method, device):
    whole, history = fit(tiny(method, select="last"), data, 1, device)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        fail_at(patched, 10)
        fit(tiny(method, select="last"), data, 1, device, tmp_path / "run.pt", save_every=0)
    fail_at(monkeypatch, 0, AssertionError("started over"))
    resumed, progress = fit(tiny(method, select="last"), data, 1, device, tmp_path / "run.pt")
    same_weights(whole, resumed)
    assert progress.curves == history.curves


@pytest.mark.parametrize(("cost", "expected"), [(0.5, [2, 4, 6, 8, 10, 12]), (4, [2, 10])])
def test_slow_checkpoints_are_written_less_often(data, tmp_path, monkeypatch, cost, expected):
    steps, saves, step = [], [], Stepper.__call__
    clock = SimpleNamespace(monotonic=lambda: 30 * len(steps) + cost * len(saves))
    monkeypatch.setattr(trainer, "time", clock)
    monkeypatch.setattr(trainer, "_save", lambda _, progress, __: saves.append(progress.step))
    monkeypatch.setattr(Stepper, "__call__", lambda *args: steps.append(1) or step(*args))
    fit(tiny("classifier", steps=12), data, 0, "cpu", tmp_path / "run.pt")
    assert saves == expected


def test_a_killed_process_resumes_exactly(data, tmp_path):
    config, checkpoint = tiny("clear", steps=60), tmp_path / "run.pt"
    with subprocess.Popen(
        [sys.executable, WORKER, json.dumps(asdict(config)), tmp_path, str(torch.get_num_threads())]
    ) as process:
        while process.poll() is None and not (
            checkpoint.exists() and torch.load(checkpoint)["progress"]["step"] > 15
        ):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL and torch.load(checkpoint)["progress"]["step"] < 60
    (whole, history), (resumed, progress) = (
        fit(config, data, 0, "cpu", path) for path in (None, checkpoint)
    )
    same_weights(whole, resumed)
    assert (progress.curves, progress.best_step) == (history.curves, history.best_step)


def test_two_processes_share_one_run(tmp_path):
    methods = ("clear", "psscreen-v2", "hst", "exam-scan")
    configs = [asdict(tiny(method, steps=4, validations=2)) for method in methods]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    subprocess.run([*launcher, WORKER, json.dumps(configs), tmp_path, "1"], check=True, timeout=300)
    for method in methods:
        first, second = (torch.load(tmp_path / f"{method}-{rank}.pt") for rank in (0, 1))
        assert first["world"] == 2 and len(first["predictions"]) == 7
        torch.testing.assert_close(first, second, atol=0, rtol=0)
        torch.testing.assert_close(first["predictions"], first["alone"])


@pytest.mark.gpu
@pytest.mark.parametrize("method", OPTIONS)
def test_a_replayed_step_is_the_ordinary_step(data, method):
    config, device, models = tiny(method, augmentation="psscreen"), torch.device("cuda"), []
    pixels = torch.tensor(data.images()).to(device)
    targets = torch.tensor(to_targets(data.labels, data.tasks)).to(device)
    for graphs in (True, False):
        models.append(place(build_method(config, data, 0), device))
        stepper = Stepper(models[-1], config, device, graphs)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            for step in range(16):
                torch.manual_seed(step)
                stepper(step, pixels[step : step + 6], targets[step : step + 6])
    same_weights(*models)


def test_the_test_split_has_no_say_and_the_seed_has(data):
    test = data.table["split"] == "test"
    spoiled = replace(
        data,
        table=data.table.assign(dr_grade=data.table["dr_grade"].mask(test, 0)),
        pixels=np.where(test.to_numpy()[:, None, None, None], 0, data.pixels),
    )
    config = tiny("multiheads", select="AUC")
    first, progress = fit(config, data, 0, "cpu")
    same_weights(first, fit(config, spoiled, 0, "cpu")[0])
    assert fit(config, data, 1, "cpu")[1].curves != progress.curves
    assert progress.best_step == max(progress.curves, key=lambda row: row["validation"])["step"]
    assert fit(replace(config, select_from=0.8), data, 0, "cpu")[1].best_step == 16


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_stops_training_and_keeps_the_last_checkpoint(data, tmp_path, monkeypatch, device):
    original = Stepper.__call__
    monkeypatch.setattr(
        Stepper,
        "__call__",
        lambda self, step, pixels, targets: original(
            self, step, pixels, targets * (torch.nan if step == 4 else 1)
        ),
    )
    with pytest.raises(Diverged, match="step 5"):
        fit(tiny("classifier"), data, 0, device, tmp_path / "run.pt", save_every=0)
    saved = torch.load(tmp_path / "run.pt")
    assert saved["progress"]["step"] == 4 and all(
        w.isfinite().all() for w in saved["weights"].values()
    )


WITH_HEADS = {name for name, options in OPTIONS.items() if "backbone" in str(options)}


@pytest.mark.parametrize("method", sorted(WITH_HEADS - {"boostlu"}))  # which has its own head_rate
def test_all_but_the_backbone_takes_the_heads_learning_rate(data, method):
    config = replace(tiny(method), learning_rate=1e-5, head_learning_rate=1e-2)
    built = build_method(config, data, 0)
    parts = Stepper(built, config, torch.device("cpu")).optimisers["model"].param_groups
    rates = {p: part["peak"] for part in parts for p in part["params"]}
    backbone = set(built.backbone.parameters())
    assert {rates.pop(p) for p in backbone & set(rates)} == {1e-5}
    assert set(rates.values()) == {1e-2}


def test_bad_settings_are_named(data):
    with pytest.raises(InputError, match="Did you mean 'kl_scale'"):
        RunConfig("clear", {"kl_scael": 1})
    with pytest.raises(InputError, match="steps must be from 1"):
        RunConfig("clear", steps=0)
    with pytest.raises(InputError, match="no labelled val"):
        fit(tiny("constant"), data.split("train"))
    with pytest.raises(InputError, match="Device 'tpu'"):
        fit(tiny("constant"), data, device="tpu")


def test_a_grid_skips_finished_runs_and_retrains_stale_ones(data, tmp_path, monkeypatch):
    trained, runs = [], [Run(tiny("classifier", steps=2), data, seed) for seed in range(3)]

    def counted(config, data, seed, *others, **named):
        trained.append(seed)
        if trained == [0, 1]:
            raise KeyboardInterrupt
        return fit(config, data, seed, *others, **named)

    monkeypatch.setattr(store_module, "fit", counted)
    store = RunStore(tmp_path, "cpu")
    with pytest.raises(KeyboardInterrupt):
        store.get(runs)
    assert [r.facts["seed"] for r in store.get([*runs, runs[0]])] == [0, 1, 2, 0]
    assert trained == [0, 1, 1, 2]
    monkeypatch.setattr(Classifier, "revision", Classifier.revision + 1)
    store.get(runs[:1])
    assert trained == [0, 1, 1, 2, 0]


def test_a_damaged_or_later_record_is_refused(tmp_path):
    for text, cause in [("{", "cannot be read"), ('{"format": 99}', "later release")]:
        (tmp_path / "run.json").write_text(text)
        with pytest.raises(InputError, match=cause):
            Record.load(tmp_path / "run.json")
