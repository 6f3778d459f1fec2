"""The commands that take a user's own files."""

import json
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import cohen_kappa_score, recall_score, roc_auc_score

from retina_lib.data.dataset import Dataset
from retina_lib.data.drawing import fundus, oct_scan
from retina_lib.data.sources import read_data
from retina_lib.data.tasks import Task
from retina_lib.training.step import Stepper
from retina_lib.trust.thresholds import expected_cuts
from retina_lib.workflows import train as training
from retina_lib.workflows.cli import main
from retina_lib.workflows.example import write_example
from retina_lib.workflows.model import load_model
from retina_lib.workflows.predict import predictions
from retina_lib.workflows.recipes import RECIPES, wants_crop
from retina_lib.workflows.scores import score_rows

SMOKE = ("--profile", "smoke", "--device", "cpu")


@pytest.fixture
def retina(capsys):
    """Runs a command, checks its exit status, and gives all that it printed."""

    def run(*words, status=0):
        found, printed = main(list(map(str, words))), "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return write_example(tmp_path_factory.mktemp("data") / "clinic", 20, 96)


@pytest.fixture(scope="module")
def model(clinic):
    training.train(clinic, clinic.parent / "model", steps=80, profile="smoke", device="cpu")
    return clinic.parent / "model"


@pytest.fixture
def small(clinic, tmp_path):
    """Thirty of the clinic's images, and a function that changes their sheet."""
    sheet = (
        read(clinic / "labels.csv")[:30]
        .iloc[:, :3]
        .set_axis(["image", "patient", "cataract"], axis=1)
    )
    (folder := tmp_path / "small").mkdir()
    for name in sheet["image"]:
        shutil.copy(clinic / "images" / name, folder)

    def write(**columns):
        sheet.assign(**columns).to_csv(folder / "labels.csv", index=False)
        return folder

    return write


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def weights(folder):
    return (folder / "weights.safetensors").read_bytes()


def test_help_imports_nothing_heavy_and_names_every_recipe():
    code = "import sys, atexit; from retina_lib.workflows.cli import main; "
    code += "atexit.register(lambda: print({'torch', 'numpy', 'pandas'} & set(sys.modules))); "
    text = subprocess.check_output(
        [sys.executable, "-c", code + "main(['train', '-h'])"], text=True
    )
    assert text.endswith("set()\n") and all(name in "".join(text.split()) for name in RECIPES)


def test_evaluation_scores_the_test_split_as_scikit_learn_does(retina, clinic, model, tmp_path):
    retina("evaluate", model, clinic, "--out", tmp_path, "--device", "cpu")
    split, scored = read(model / "split.csv"), pd.read_csv(tmp_path / "predictions.csv")
    assert split.groupby("patient")["split"].nunique().max() == 1
    assert scored["image"].tolist() == split.query("split == 'test'")["image"].tolist()
    metrics = pd.read_csv(tmp_path / "metrics.csv").set_index(["task", "metric"])["value"]
    for task in ("cataract", "amd", "pm"):
        truth, said, p = scored[[f"true_{task}", task, f"p_{task}"]].dropna().to_numpy().T
        assert metrics[task, "AUC"] == pytest.approx(roc_auc_score(truth, p))
        assert metrics[task, "QWK"] == pytest.approx(cohen_kappa_score(truth, said))
        assert metrics[task, "specificity"] == pytest.approx(recall_score(truth, said, pos_label=0))
    assert metrics["cataract", "AUC"] > 0.9
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") == 3

    retina("predict", model, *scored["image"], "--out", tmp_path / "again.csv", "--device", "cpu")
    again = pd.read_csv(tmp_path / "again.csv")
    pd.testing.assert_frame_equal(again, scored[again.columns], atol=1e-5)


def test_training_images_are_known_when_moved_renamed_or_re_encoded(retina, model, tmp_path):
    split, data = read(model / "split.csv"), tmp_path / "elsewhere"
    trained, tested = (
        split.query("split == @name")["image"].tolist() for name in ("train", "test")
    )
    data.mkdir()
    shutil.copy(trained[0], data / "a.png")
    Image.open(trained[5]).resize((128, 128)).save(data / "b.jpg", quality=90)
    shutil.copy(tested[0], data / "e.png")
    for name in "cd":
        Image.fromarray(fundus(ord(name), 96).image).save(data / f"{name}.png")
    (data / "labels.csv").write_text("image,patient,amd\na,1,1\nb,2,0\nc,1,0\nd,3,1\ne,4,0\n")
    assert "2 of 5" in retina("evaluate", model, data, "--out", tmp_path / "1")
    assert read(tmp_path / "1" / "predictions.csv")["image"].str[-5].tolist() == ["d", "e"]
    assert "NOT HELD OUT: 3" in retina(
        "evaluate", model, data, "--out", tmp_path / "2", "--split", "all"
    )
    assert "NOT HELD OUT" in (tmp_path / "2" / "report.html").read_text(encoding="utf-8")

    (data / "labels.csv").write_text("image,amd\na,1\n")
    assert "--split all" in retina("evaluate", model, data, "--out", tmp_path / "3", status=2)
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("split.csv"))
    assert "may include its training" in retina("evaluate", bare, data, "--out", tmp_path / "3")
    (data / "labels.csv").write_text("image,glaucoma\na,1\n")
    assert "cataract, amd, pm" in retina("evaluate", model, data, "--out", tmp_path / "4", status=2)


def test_black_margins_change_no_probability(model, tmp_path):
    for eye in range(6):
        image = fundus(eye, 300, eye, {"cataract": eye % 2}).image
        Image.fromarray(image).save(tmp_path / f"{eye}a.jpg", quality=95)
        Image.fromarray(np.pad(image, [(40, 90), (333, 250), (0, 0)])).save(
            tmp_path / f"{eye}b.jpg", quality=95
        )
    p = pd.concat(predictions(load_model(model), tmp_path)).filter(regex="^p_").to_numpy()
    assert abs(p[::2] - p[1::2]).max() < 0.02 and np.ptp(p[:, 0]) > 0.3


def test_bad_files_get_a_status_and_change_nothing_else(retina, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "=new").mkdir()
    assert "no files" in retina("predict", model, folder, "--out", "p.csv", status=2)
    eye = Image.fromarray(fundus(0, 96).image)
    eye.save(folder / "眼.JPG")
    retina("predict", model, "=new", "--out", "alone.csv", "--device", "cpu")
    Image.new("RGB", (50, 50)).save(folder / "black.png")
    (folder / "cut.jpg").write_bytes((folder / "眼.JPG").read_bytes()[:1200])
    (folder / "notes.docx").write_text("text")
    eye.save(folder / "stack.tif", save_all=True, append_images=[eye])
    assert "3 ok" in retina("predict", model, "=new", "--out", "p.csv", "--device", "cpu")
    table = read("p.csv")
    answers = ["cataract", "p_cataract", "amd", "p_amd", "pm", "p_pm"]
    assert list(table) == ["image", "status", *answers, "set_cataract", "refer"]
    assert table["refer"][:3].tolist() == table["status"][:3].tolist()
    assert table["status"].tolist() == ["blank", "truncated", "unreadable", "ok", "ok", "ok"]
    assert (table.iloc[:3, 2:-1] == "").all(axis=None) and table["image"][4] == "'=new/stack.tif#2"
    np.testing.assert_allclose(
        table[answers][-1:].astype(float), pd.read_csv("alone.csv")[answers], atol=1e-5
    )
    retina("predict", model, folder / "cut.jpg", "--out", "none.csv")
    assert list(read("none.csv")) == list(table)


def test_prediction_reads_only_a_little_ahead(model, clinic, monkeypatch):
    files = iter([next((clinic / "images").iterdir())] * 5000)
    monkeypatch.setattr("retina_lib.workflows.predict.find_images", lambda *_, **__: files)
    assert len(next(predictions(load_model(model), []))) and len(list(files)) > 4700


def test_nothing_is_overwritten_unasked(retina, clinic, model, small, tmp_path):
    for name in ("file", "metrics.csv"):
        (tmp_path / name).write_text("mine")
    before = weights(model)
    for *command, out in [
        ("train", clinic, *SMOKE, model),
        ("predict", model, clinic, tmp_path / "file"),
        ("export", model, tmp_path / "file"),
        ("audit", clinic, tmp_path / "file"),
        ("evaluate", model, clinic, tmp_path),
    ]:
        assert "--overwrite" in retina(*command, "--out", out, status=2)
    copy = shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    retina("train", small(), "--out", copy, "--overwrite", *SMOKE, "--set", "epocs=1", status=2)
    assert weights(copy) == weights(model) == before
    retina("train", small(), "--out", copy, "--overwrite", *SMOKE)
    assert len(load_model(copy).tasks) == 1
    assert (tmp_path / "file").read_text() == (tmp_path / "metrics.csv").read_text() == "mine"


@pytest.mark.parametrize("kind", ["patient", "renamed", "re-encoded"])
def test_leakage_stops_training(retina, small, tmp_path, kind):
    splits, out = ["train"] * 18 + ["val"] * 6 + ["test"] * 6, tmp_path / "model"
    data = small(split=splits, **{"patient": [*range(29), 0]} if kind == "patient" else {})
    first, last = data / "synthetic_0000.png", data / "synthetic_0029.png"
    if kind == "renamed":
        shutil.copy(first, last)
    elif kind == "re-encoded":
        Image.open(first).save(last, "JPEG", quality=85)
    assert "LEAKAGE" in retina("audit", data, "--out", tmp_path / "findings.csv", status=1)
    assert str(last) in set(read(tmp_path / "findings.csv")["image"])
    assert "--allow-leakage" in retina("train", data, "--out", out, *SMOKE, status=2)
    assert not out.exists()
    retina("train", data, "--out", out, *SMOKE, "--allow-leakage")
    assert "--allow-leakage" in (out / "model_card.md").read_text(encoding="utf-8")
    assert "--allow-leakage" in retina("evaluate", out, data, "--out", out)
    assert str(last) not in set(read(out / "predictions.csv")["image"])


def test_copies_land_in_one_split(retina, small, tmp_path):
    data = small(patient="")
    for i in range(15):
        Image.open(data / f"synthetic_{i:04d}.png").save(
            data / f"synthetic_{i + 15:04d}.png", "JPEG", quality=90
        )
    assert "name no patient" in retina("train", data, "--out", tmp_path, *SMOKE)
    splits = read(tmp_path / "split.csv")["split"].tolist()
    assert splits[:15] == splits[15:] and len(set(splits)) == 3


def test_only_the_same_command_resumes(retina, small, tmp_path, monkeypatch):
    command, taken, step = ("train", small(), *SMOKE, "--steps", 6, "--out"), [], Stepper.__call__
    retina(*command, tmp_path / "whole")

    def interrupted(self, number, *batch):
        taken.append(number)
        if len(taken) == 4:
            raise KeyboardInterrupt
        return step(self, number, *batch)

    monkeypatch.setattr(training, "SAVE_EVERY", 0)
    monkeypatch.setattr(Stepper, "__call__", interrupted)
    retina(*command, tmp_path / "cut", status=130)
    assert "no model.json" in retina("export", tmp_path / "cut", "--out", tmp_path / "x", status=2)
    for name in "abc":
        shutil.copytree(tmp_path / "cut", tmp_path / name)
    assert "Resuming" in retina(*command, tmp_path / "cut")
    assert taken == [0, 1, 2, 3, 3, 4, 5] and weights(tmp_path / "cut") == weights(
        tmp_path / "whole"
    )
    assert not list((tmp_path / "cut").glob(".*"))
    assert "afresh" in retina(*command, tmp_path / "a", "--set", "learning_rate=0.01")
    assert "afresh" in retina(*command, tmp_path / "b", "--seed", 1)
    small(cataract=[0, 1] * 15)
    assert "afresh" in retina(*command, tmp_path / "c")
    assert taken[7:] == [*range(6)] * 3


def test_thresholds_come_from_validation_images(clinic, model):
    loaded, table = load_model(model), read_data(clinic)
    table = table[read(model / "split.csv")["split"] == "val"]
    p = pd.concat(predictions(loaded, table["image"]))["p_cataract"].to_numpy()
    (expected,) = expected_cuts(table["cataract"].to_numpy(int), p, 2, [np.arange(len(p))])
    assert loaded.thresholds["cataract"] == pytest.approx(expected, abs=1e-5)
    assert "cataract" in loaded.policy.scalings and "amd" not in loaded.policy.scalings
    assert loaded.thresholds["amd"] == 0.5  # too few patients have AMD


def test_an_untidy_sheet_gives_the_same_model(retina, small, tmp_path):
    data = small()
    retina("train", data, "--out", tmp_path / "clean", *SMOKE)
    rows = [f" {i[:-4]} ;{p}; {c.upper()}" for i, p, c in read(data / "labels.csv").to_numpy()]
    lines = ["Our study;;", "", "File Name;Patient ID;CATARACT ", *rows, ";;"]
    (data / "labels.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    retina("train", data, "--out", tmp_path / "untidy", *SMOKE)
    assert weights(tmp_path / "clean") == weights(tmp_path / "untidy")


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe(retina, small, tmp_path, recipe):
    own = []
    if "psscreen" in recipe:
        (tmp_path / "texts.json").write_text(
            json.dumps({"cataract": ["a cloudy lens veils the macula"]})
        )
        own = ["--descriptions", tmp_path / "texts.json", "--set", "option.warmup=0.5"]
    retina("train", small(), "--out", tmp_path, "--recipe", recipe, "--steps", 2, *SMOKE, *own)
    model = load_model(tmp_path)
    assert (
        model.method.name == RECIPES[recipe].method and model.provenance["training"]["steps"] == 2
    )
    assert not own or (model.options.warmup == 0.5 and "cataract" in model.options.descriptions)


@pytest.mark.parametrize(
    "words, message",
    [
        ("--set epocs=1", "Did you mean 'epochs'"),
        ("--recipe clear --set head_learning_rate=0.1", "clear does not use head_learning_rate"),
        ("--set epochs=1 --steps 3", "either steps or epochs"),
        ("--set learning_rate=fast", "must be float"),
        ("--set crop=maybe", "true or false"),
        ("--set backbone=local-dir:x", "not a name from timm"),
        ("--steps 0", "steps must be from 1"),
        ("--seed -1", "seed"),
        ("--sensitivity 90", "such as 0.9"),
        ("--coverage 1", "such as 0.9"),
        ("--recipe psscreen", "Did you mean"),
        ("--tasks catarct", "Did you mean 'cataract'"),
    ],
)
def test_bad_settings_are_refused_before_the_audit(retina, clinic, tmp_path, words, message):
    printed = retina("train", clinic, "--out", tmp_path / "model", *SMOKE, *words.split(), status=2)
    assert message in printed and "Audit" not in printed and not (tmp_path / "model").exists()


def test_minus_one_unreadable_files_and_a_task_without_negatives(retina, small, tmp_path):
    data = small(amd=[1, -1] * 15)
    (data / "synthetic_0003.png").write_text("lost")
    command = ("train", data, "--out", tmp_path, *SMOKE)
    assert "--minus-one" in retina(*command, status=2)
    assert "--skip-unreadable" in retina(*command, "--minus-one", "unknown", status=2)
    lenient = ("--minus-one", "unknown", "--skip-unreadable")
    printed = retina(*command, *lenient)
    assert printed.index("amd has only the class 1") < printed.index("Recipe")
    assert "over 2 of 4 classes" in retina("evaluate", tmp_path, data, "--out", tmp_path, *lenient)
    auc = pd.read_csv(tmp_path / "metrics.csv").query("metric == 'AUC'").set_index("task")
    assert np.isnan(auc["value"]["amd"]) and auc["value"]["(mean)"] == auc["value"]["cataract"]


def test_users_text_stays_text(retina, small, tmp_path):
    names = ["=1+1", "<script>", "$a^^b$", "正常", "תקין"]
    data = small(status=names * 6, source=["<script>$^$", "@北"] * 15)
    retina("train", data, "--out", tmp_path, *SMOKE, "--tasks", "status:multiclass")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        retina("evaluate", tmp_path, data, "--out", tmp_path)
    page, card = (
        (tmp_path / n).read_text(encoding="utf-8") for n in ("report.html", "model_card.md")
    )
    assert "<script" not in page and "&lt;script&gt;" in page and "正常" in page
    assert all(line.startswith("    ") for line in card.splitlines() if "<script" in line)
    for name in ("metrics.csv", "predictions.csv", "split.csv"):
        assert not read(tmp_path / name).stack().str.startswith(("=", "@")).any()
    table = read(tmp_path / "predictions.csv")
    assert set(table["status"]) == {"ok"} and set(table["status_"].str.lstrip("'")) <= set(names)
    np.testing.assert_allclose(table.filter(regex="^p_").astype(float).sum(axis=1), 1, atol=1e-5)
    assert read(tmp_path / "metrics.csv")["source"].nunique() == 3


def test_class_folders_of_scans_are_not_cropped(retina, tmp_path):
    for i in range(16):
        (folder := tmp_path / "scans" / ["normal", "fluid"][i % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(oct_scan(i, 64, findings={"fluid": i % 2}).image).save(folder / f"{i}.png")
    assert "whole pictures" in retina("train", tmp_path / "scans", "--out", tmp_path / "m", *SMOKE)
    model = load_model(tmp_path / "m")
    assert not model.preparation.crop and model.tasks == (
        Task("label", "binary", ("normal", "fluid")),
    )


def test_cropping_of_real_sets(real_data):
    sets = {"fundus/hygd": 1, "angiography/ffa_diagnosis": 1, "oct/noor": 0, "oct/kermany": 0}
    assert {name: wants_crop(read_data(real_data / name)["image"]) for name in sets} == sets


def labelled(**columns):
    return Dataset("", pd.DataFrame({"source": "s", **columns}), (Task("amd"),), np.empty(0), "")


def test_intervals_resample_patients():
    rng = np.random.default_rng(0)
    amd, p = rng.integers(2, size=200), rng.random((200, 1))
    once = score_rows(labelled(amd=amd, patient=np.arange(200)), p, {}).set_index("metric")
    repeated = labelled(amd=amd.repeat(4), patient=np.arange(200).repeat(4))
    fourfold = score_rows(repeated, p.repeat(4, 0), {}).set_index("metric")
    np.testing.assert_allclose(once[["ci_low", "ci_high"]], fourfold[["ci_low", "ci_high"]])
    value, low, high = once.loc["OA", ["value", "ci_low", "ci_high"]]
    assert high - low == pytest.approx(2 * 1.96 * (value * (1 - value) / 200) ** 0.5, rel=0.15)
