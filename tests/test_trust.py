"""Calibration, operating points, sets, referral and the feature cache."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import expit, softmax
from sklearn.metrics import cohen_kappa_score

from retina_lib.data.dataset import Dataset
from retina_lib.data.drawing import fundus, oct_scan
from retina_lib.data.phantoms import grading_phantoms
from retina_lib.data.tasks import DR_GRADE, Task, decide
from retina_lib.errors import InputError
from retina_lib.methods.default import Default, DefaultOptions
from retina_lib.training import features
from retina_lib.training.config import RunConfig
from retina_lib.training.trainer import fit, predict_dataset
from retina_lib.trust import familiarity
from retina_lib.trust.policy import Policy, check_policy, fit_policy, read_task
from retina_lib.trust.thresholds import best_threshold
from retina_lib.workflows.cli import main
from retina_lib.workflows.example import write_example
from retina_lib.workflows.model import load_model
from retina_lib.workflows.recipes import configure
from retina_lib.workflows.train import train

AMD, CPU = Task("amd"), torch.device("cpu")
FORMAT_2 = Path(__file__).parent / "fixtures" / "model-v2"


def labelled(task, truth, patient=None, source="s"):
    table = pd.DataFrame({"source": source, "patient": patient, task.name: truth})
    return Dataset("", table, (task,), np.empty(0), "")


def graded(rng, count):
    """Grades, and the outputs of a model that is twice too bold about them."""
    logits = rng.normal(-1, 1.2, (count, 1)) * np.arange(5)
    truth = (softmax(logits, 1).cumsum(1) < rng.random((count, 1))).sum(1)
    return truth, softmax(2 * logits, 1)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 7)), max_size=20))
def test_no_threshold_has_a_better_kappa(cases):
    positive, level = np.array([(0, 3), (1, 4), *cases]).T
    chosen = best_threshold(positive == 1, (level / 7).astype(np.float32))
    best = max(cohen_kappa_score(positive, level > k) for k in set(level) - {level.max()})
    assert cohen_kappa_score(positive, level / 7 > chosen) >= best - 1e-9


def test_a_policy_needs_patients_and_not_just_images():
    amd = np.arange(20) // 10
    p = amd[:, None] * 0.2
    policy, _ = fit_policy(labelled(AMD, amd, np.arange(20) // 2), p, calibrate=False)
    assert policy.thresholds == {"amd": 0.1} and not policy.scalings
    policy, notes = fit_policy(labelled(AMD, amd, np.arange(20) // 5), p)
    assert policy == Policy({"amd": 0.5}) and "NO PROMISE" in notes["amd"][0]


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.booleans()), max_size=60),
    st.sampled_from([AMD, DR_GRADE, replace(DR_GRADE, kind="multiclass")]),
    st.sampled_from([None, 0.5, 0.99]),
    st.booleans(),
)
def test_any_validation_set_gives_a_valid_policy(cases, task, sensitivity, calibrate):
    truth, said, source = np.array(cases, int).reshape(-1, 3).T
    size = len(task.classes)
    outputs = np.eye(size, dtype=np.float32)[said % size][:, int(size == 2) :]  # exactly 0 or 1
    data = labelled(task, truth % size, source=source)
    policy, _ = fit_policy(data, outputs, calibrate, sensitivity)
    check_policy(policy, [task])
    p = policy.calibrated(torch.tensor(outputs), [task]).numpy()
    reading = read_task(policy, task, p)
    assert np.isfinite(p).all() and set(reading.decisions) <= set(range(size))
    assert reading.sets is None or reading.sets[np.arange(len(p)), reading.decisions].all()


def test_the_promises_about_grades_hold_on_new_patients():
    rng = np.random.default_rng(0)
    (truth, outputs), (new, answers) = graded(rng, 3000), graded(rng, 20_000)
    data = labelled(DR_GRADE, truth)
    policy, keen = (fit_policy(data, outputs, sensitivity=s)[0] for s in (None, 0.9))
    assert policy.scalings["dr_grade"].slope == pytest.approx(0.5, abs=0.05)
    p = policy.calibrated(torch.tensor(answers), [DR_GRADE]).numpy()
    reading, found = read_task(policy, DR_GRADE, p), decide(p, [DR_GRADE], keen.limits)[:, 0]
    cut, likeliest = (
        cohen_kappa_score(new, said, weights="quadratic")
        for said in (reading.decisions, p.argmax(1))
    )
    assert cut > likeliest + 0.01
    assert all(reading.sets[new == k, k].mean() > 0.86 for k in range(5))
    assert all((found[new >= k] >= k).mean() > 0.89 for k in range(1, 5))
    far = abs(reading.decisions - new) > 1
    assert far[reading.doubtful].mean() > 3 * far[~reading.doubtful].mean()


def test_a_clinic_with_more_disease_does_not_raise_the_rare_clinics_threshold():
    rng = np.random.default_rng(0)
    p = expit(rng.normal(np.repeat([-4, 1.5], 4000), 1.7))[:, None]
    truth, sources = rng.binomial(1, p[:, 0]), np.repeat(["rare", "common"], 4000)
    apart, pooled = (
        fit_policy(labelled(AMD, truth, source=source), p)[0].thresholds["amd"]
        for source in (sources, "all")
    )
    assert apart < 0.35 < 0.4 < pooled


def test_one_clinics_obvious_cases_do_not_keep_anothers_promise():
    rng = np.random.default_rng(0)
    truth, sources = (
        np.repeat([0, 1, 1], [500, 100, 900]),
        np.repeat(["subtle", "plain"], [600, 900]),
    )
    p = expit(rng.normal(np.repeat([-3, -1, 4], [500, 100, 900])))[:, None]
    policy, _ = fit_policy(labelled(AMD, truth, source=sources), p, False, 0.9)
    assert read_task(policy, AMD, p[500:600]).decisions.mean() >= 0.9
    assert (p[500:600] >= policy.floors["amd"][1]).mean() >= 0.9


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A default model on a tiny frozen network, which is treated as if it were pretrained."""
    folder = tmp_path_factory.mktemp("guarded")
    create = timm.create_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("timm.create_model", lambda name, pretrained, **more: create(name, **more))
        patch.setitem(familiarity.NEAREST_LIMIT, "test_vit", 1e-6)
        settings = {"backbone": "test_vit", "image_size": 32}
        data = write_example(folder / "clinic", 20, 64)
        train(data, folder / "model", steps=30, settings=settings, device="cpu", sensitivity=0.9)
    return folder / "model"


def test_an_unfamiliar_picture_gets_no_diagnosis_unless_asked(guarded, tmp_path):
    seen = pd.read_csv(guarded / "split.csv").query("split == 'val'")["image"].tolist()
    Image.fromarray(oct_scan(0, 64).image).save(scan := tmp_path / "scan.png")
    command = ["predict", str(guarded), str(scan), *seen, "--out"]
    assert main([*command, str(tmp_path / "a.csv")]) == 0
    assert main([*command, str(tmp_path / "b.csv"), "--keep-unfamiliar"]) == 0
    strict, lenient = (pd.read_csv(tmp_path / name) for name in ("a.csv", "b.csv"))
    assert strict["status"][0] == "unfamiliar" and strict.iloc[0, 2:-1].isna().all()
    assert (strict["status"] == "ok").mean() > 0.8 and set(lenient["status"]) == {"ok"}
    assert lenient["refer"][0].startswith("unfamiliar") and lenient["p_amd"].notna().all()
    assert "NO PROMISE of a sensitivity" in (guarded / "model_card.md").read_text(encoding="utf-8")


def test_the_onnx_file_gives_the_calibrated_probabilities(guarded, tmp_path):
    model, pixels = load_model(guarded), fundus(0, 32).image[None]
    assert main(["export", str(guarded), "--out", str(tmp_path / "m.onnx")]) == 0
    images = pixels.transpose(0, 3, 1, 2) / np.float32(255)
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"images": images})
    np.testing.assert_allclose(found, model.probabilities(pixels), atol=1e-4)
    assert abs(found - model.method(torch.tensor(images)).detach().numpy()).max() > 1e-3


def test_format_2_keeps_its_answers():
    model, pixels = load_model(FORMAT_2), np.arange(192, dtype=np.uint8).reshape(1, 8, 8, 3)
    p = model.probabilities(pixels)
    # The constant predictor's shares (1/6, 2/6, 3/6), squared, with the last halved.
    np.testing.assert_allclose(p, np.array([[1, 4, 4.5]]) / 9.5, atol=1e-5)
    reading = read_task(model.policy, model.tasks[0], p)
    assert reading.decisions.tolist() == [1] and reading.sets.tolist() == [[False, True, True]]


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("cuts", {"grade": [1.5, 0.5]}, "cuts that rise"),
        ("floors", {"grade": [0.1]}, "for each class"),
        ("scalings", {"grade": [-1, [0, 0, 0]]}, "slope above 0"),
        ("scalings", {"other": [1, [0, 0, 0]]}, "other needs"),
        ("doubt", 10, "from 0 to 1"),
        ("distance_limit", 0.2, "must be null"),
        ("floors", None, "damaged"),
    ],
)
def test_a_badly_edited_policy_is_refused(tmp_path, key, value, message):
    saved = json.loads((FORMAT_2 / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(saved | {key: value}))
    (tmp_path / "weights.safetensors").write_bytes((FORMAT_2 / "weights.safetensors").read_bytes())
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)


def test_without_pretraining_the_default_is_the_resnet():
    data = grading_phantoms(20, 32)
    scratch, resnet = (
        configure(r, "small", data, {"pretrained": False}) for r in ("default", "resnet")
    )
    assert scratch == resnet and configure("default", "small", data, {}).method == "default"


@pytest.fixture
def frozen(tmp_path, monkeypatch):
    monkeypatch.setenv("RETINA_CACHE", str(tmp_path))
    data = grading_phantoms(40, 32)
    return Default(data.tasks, DefaultOptions("test_vit", pretrained=False), 32), data


def test_training_from_the_cache_matches_training_from_pictures(frozen, monkeypatch):
    _, data = frozen
    options = {"backbone": "test_vit", "pretrained": False}
    config = RunConfig("default", options, 32, 10, 8, augmentation="none", select="last")
    cached = predict_dataset(fit(config, data, 0, "cpu")[0], data, CPU)
    monkeypatch.setattr("retina_lib.training.trainer.encoded", lambda _, data, __: data)
    direct = predict_dataset(fit(config, data, 0, "cpu")[0], data, CPU)
    assert abs(cached - direct).max() < 1e-4 < 1e-3 < direct.std(0).max()


def test_an_interrupted_pass_resumes(frozen, monkeypatch):
    method, data = frozen
    whole, encode, calls = (
        method.encode(torch.tensor(data.images()).movedim(3, 1) / 255),
        method.encode,
        [],
    )
    features.encoded(method, data.split("val"), CPU)
    monkeypatch.setattr(method, "encode", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        features.encoded(method, data, CPU)
    monkeypatch.setattr(method, "encode", lambda x: calls.append(len(x)) or encode(x))
    np.testing.assert_allclose(features.encoded(method, data, CPU).images(), whole, atol=5e-3)
    assert sum(calls) == len(data) - len(data.split("val"))


def test_a_changed_collection_encodes_only_its_new_pictures(frozen, monkeypatch):
    method, data = frozen
    features.encoded(method, data.where(np.arange(len(data)) >= 3), CPU)
    pixels = data.pixels[::-1].copy()
    pixels[0, 0, 0] += 1
    encode, calls = method.encode, []
    monkeypatch.setattr(method, "encode", lambda x: calls.append(len(x)) or encode(x))
    found = features.encoded(method, replace(data, pixels=pixels, pixel_id="grown"), CPU).pixels
    np.testing.assert_allclose(found, encode(torch.tensor(pixels).movedim(3, 1) / 255), atol=5e-3)
    assert sum(calls) == 1 + 1 + 3  # one to learn the shape, the changed one, the three left out


def test_the_cache_is_bounded_and_a_full_disk_is_named(frozen, monkeypatch):
    method, data = frozen
    sets = [replace(data, pixel_id=name) for name in "abcd"]
    size = features.encoded(method, sets[0], CPU).pixels.nbytes
    os.utime(features.feature_folder(method, sets[0]) / "features.npy", (0, 0))
    monkeypatch.setattr(features, "KEPT_BYTES", 1.5 * size)
    for own in sets[1:3]:
        features.encoded(method, own, CPU)
    assert [features.feature_folder(method, own).exists() for own in sets[:3]] == [
        False,
        True,
        True,
    ]
    full = features.shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(features.shutil, "disk_usage", lambda _: full)
    with pytest.raises(InputError, match="RETINA_CACHE"):
        features.encoded(method, sets[3], CPU)
