"""Frames grouped by exam: gathering them, both methods, and the commands."""

import json
import shutil
import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import roc_auc_score
from test_methods import PINS
from test_own_data import SMOKE, read, weights
from test_own_data import retina as retina
from test_training import fail_at, same_weights, tiny

from retina_lib.data.augment import AUGMENTATIONS, augment
from retina_lib.data.dataset import Dataset
from retina_lib.data.exams import NUMBER, Exams, as_exams, gather_exams, sound_exams
from retina_lib.data.prepare import prepare
from retina_lib.data.sequences import angiogram_series, sequence_phantoms, write_sequences
from retina_lib.data.tasks import DR_GRADE, Task
from retina_lib.errors import InputError
from retina_lib.losses.evidential import EvidentialLoss, EvidentialOptions
from retina_lib.methods.registry import method_class
from retina_lib.models.time_scan import last_state
from retina_lib.training.devices import infer_exams, pictures_per_batch
from retina_lib.training.trainer import build_method, fit, predict_dataset
from retina_lib.workflows.model import load_model
from retina_lib.workflows.predict import predictions
from retina_lib.workflows.train import train

BOTH, CPU, LEAK = ["exam-fusion", "exam-scan"], torch.device("cpu"), [Task("leak")]


def frames(**columns):
    usual = {"image": ["/a", "/b", "/c"], "source": "s", "patient": "P", "exam": "E"}
    return pd.DataFrame(usual | {"time": ["1", "2", "3"], "leak": 1} | columns)


def grouped(table, ordered=True):
    table = sound_exams(table, LEAK, ordered, len)
    return ["".join(own.str[1:]) for _, own in table.groupby(NUMBER)["image"]]


@pytest.fixture(scope="module")
def data():
    return sequence_phantoms(20, 32)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return write_sequences(tmp_path_factory.mktemp("exams") / "clinic", 20, 64)


@pytest.fixture(scope="module")
def model(clinic):
    train(clinic, clinic.parent / "model", "exam-scan", profile="smoke", device="cpu")
    return clinic.parent / "model"


@pytest.mark.parametrize(
    "columns, expected",
    [
        ({"time": ["100", "9.5", "20"]}, ["bca"]),
        ({"time": "5", "image": ["/10", "/9", "/1"]}, ["1910"]),
        ({"eye": ["OD", "OS", "right"]}, ["ac", "b"]),
        ({"eye": [None, "OS", None], "patient": ["P", None, None]}, ["abc"]),
        ({"modality": ["FA", "ICGA", "ffa"], "leak": [1, 0, 1]}, ["ac", "b"]),
        ({"patient": ["P", "Q", "P"]}, ["ac", "b"]),
        ({"source": ["s", "t", "t"]}, ["a", "bc"]),
        ({"exam": [None, None, "E"], "time": None}, ["a", "b", "c"]),
        ({"exam": None, "time": None, "image": ["/x#10", "/x#2", "/y"]}, ["x#2x#10", "y"]),
        ({"image": ["/a", "/a", "/b"], "time": ["1", "1", "2"]}, ["ab"]),
        ({"time": None, "leak": None}, ["abc"]),
    ],
)
def test_which_rows_make_an_exam(columns, expected):
    assert grouped(frames(**columns)) == expected


@pytest.mark.parametrize(
    "columns, message",
    [
        ({"time": ["1", None, "3"]}, "b has no time in seconds.*exam-fusion"),
        ({"time": ["1", "2", "1:30"]}, "c has no time"),
        ({"time": ["inf", "2", "3"]}, "a has no time"),
        ({"time": ["1", None, "3"], "image": ["/x#1", "/x#2", "/x#3"]}, "x#2 has no time"),
        ({"leak": [1, None, 0]}, "exam E: its frames differ in leak"),
        ({"split": ["train", None, "test"]}, "differ in split"),
        ({"eye": ["OD", "OS", None]}, "c names no eye"),
        ({"image": list(map(str, range(2001))), "time": "1"}, "over 2,000 frames"),
    ],
)
def test_a_faulty_exam_is_named(columns, message):
    with pytest.raises(InputError, match=message):
        grouped(frames(**columns))


def test_fusion_needs_no_times_and_one_label_serves_an_exam():
    table = frames(time=None, leak=[None, 1, None], split=[None, None, "val"])
    table = sound_exams(table, LEAK, False, len)
    assert table[["leak", "split"]].to_numpy().tolist() == [[1, "val"]] * 3


@settings(max_examples=10)
@given(
    st.data(),
    st.lists(st.tuples(st.sampled_from("EF"), st.integers(0, 11)), min_size=1, max_size=9),
)
def test_the_order_of_the_rows_does_not_matter(draw, rows):
    table = pd.DataFrame(rows, columns=["exam", "time"]).rename_axis("image").reset_index()
    table = table.assign(image=table["image"].astype(str), source="s")
    first, _ = gather_exams(table, [], True)
    second, _ = gather_exams(table.iloc[draw.draw(st.permutations(range(len(rows))))], [], True)
    pd.testing.assert_frame_equal(first, second)
    assert list(zip(first["exam"], first["time"].astype(int), strict=True)) == sorted(rows)


@given(st.integers(1, 400), st.integers(1, 16), st.integers(0, 99))
def test_a_clip_is_in_order_and_spans_its_exam(count, length, seed):
    exams = Exams("", pd.DataFrame(index=[0]), (), np.arange(count), "", frames=(np.arange(count),))
    (clip,) = exams.clips(np.zeros(1, int), length, np.random.default_rng(seed))
    assert len(clip) == length and (np.diff(clip) >= 0).all()
    assert np.diff([-1, *clip, count]).max() <= -(-count // length)


def test_the_fingerprint_knows_the_grouping():
    def fingerprint(exams):
        table, _ = gather_exams(frames(exam=list(exams), split="train"), [], True)
        return as_exams(Dataset("", table, tuple(LEAK), np.empty(0), "")).fingerprint

    assert fingerprint("EEF") == fingerprint("XXY") != fingerprint("EFF")


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_an_exams_frames_get_one_view(name, monkeypatch):
    monkeypatch.setattr(
        torch, "randn_like", torch.zeros_like
    )  # the noise alone is each frame's own
    torch.manual_seed(0)
    clips = torch.rand(10, 4, 3, 20, 20)
    torch.manual_seed(1)
    views = augment(clips, name, 16)
    for frame in range(4):
        torch.manual_seed(1)
        torch.testing.assert_close(views[:, frame], augment(clips[:, frame], name, 16))


def test_the_scan_is_its_recurrence_and_a_zero_step_is_no_frame(backend):
    torch.manual_seed(0)
    x, steps = (torch.rand(1, 5, 2, 3, device=backend, requires_grad=True) for _ in range(2))
    state = torch.zeros_like(x[:, 0])
    for t in range(5):
        state = torch.lerp(x[:, t], state, (-steps[:, t]).exp())
    padded = last_state(torch.cat([x, 9 + x], 1), torch.cat([steps, 0 * steps], 1))
    slopes = [torch.autograd.grad(y.square().sum(), [x, steps]) for y in (padded, state)]
    torch.testing.assert_close([padded, slopes[0]], [state, slopes[1]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", BOTH)
def test_neither_other_exams_nor_repeated_frames_change_an_answer(data, name):
    method, own = build_method(tiny(name), data, 0), data.frames[0]

    def answers(*sequences):
        return predict_dataset(
            method, replace(data, table=data.table[: len(sequences)], frames=sequences), CPU
        )

    alone = answers(own)[0]
    company = answers(own[:1], own.repeat(60), own, own[::-1])
    np.testing.assert_allclose(company[1:3], [alone, alone], atol=1e-5)
    assert np.allclose(company[3], alone, atol=1e-7, rtol=0) == (name == "exam-fusion")
    clip = torch.tensor(data.pixels[own]).permute(0, 3, 1, 2)[None] / 255
    np.testing.assert_allclose(method(clip).detach()[0], alone, atol=1e-5)


def test_a_long_exam_is_never_in_memory_whole(data, monkeypatch):
    monkeypatch.setattr("retina_lib.training.devices.pictures_per_batch", lambda *_: 8)
    made, most = [], []

    def stream():
        for _ in range(100):
            made.append(weakref.ref(frame := data.pixels[0].copy()))
            most.append(sum(ref() is not None for ref in made))
            yield 0, frame

    assert len(list(infer_exams(build_method(tiny("exam-scan"), data, 0), stream(), CPU))) == 1
    assert len(made) == 100 and max(most) <= 16 and pictures_per_batch(4096, CPU) == 1


@pytest.mark.parametrize("name", BOTH)
def test_the_loss_is_clears_on_the_known_labels(name):
    kind = method_class(name)
    method = kind([Task("amd"), DR_GRADE], kind.parse(tiny(name).options), 32).eval()
    clips, targets = torch.rand(3, 2, 3, 32, 32), -torch.ones(3, 6)
    targets[:2, 1:] = torch.eye(5)[[4, 1]]
    features = method.frame_features(clips.flatten(0, 1)).unflatten(0, (3, 2))
    expected = EvidentialLoss(EvidentialOptions("fixed"))(
        method.evidence(features)[:2, 2:], targets[:2, 1:]
    )
    torch.testing.assert_close(method.objectives(clips, targets)["model"], expected["loss"])


def test_only_the_scan_tells_leakage_from_a_window_defect():
    assert np.array_equal(angiogram_series(1, 32, 5, True), angiogram_series(1, 32, 5, False)[::-1])
    data, accuracy = sequence_phantoms(250, 16), {}
    test = data.where(data.table["split"] != "train")
    for name in BOTH:
        config = tiny(
            name,
            image_size=16,
            steps=50,
            batch_size=16,
            augmentation="flips",
            learning_rate=3e-3,
            select="last",
        )
        method, _ = fit(config, data, 0, "cpu")
        accuracy[name] = (predict_dataset(method, test, CPU).round() == test.labels).mean()
    assert accuracy["exam-scan"] > 0.9 and 0.38 < accuracy["exam-fusion"] < 0.62, accuracy


@pytest.mark.parametrize("name", BOTH)
def test_training_on_clips_is_pinned_and_resumes_exactly(data, name, tmp_path, monkeypatch):
    config = tiny(name, steps=4, validations=1, select="last", learning_rate=3e-4)
    whole, history = fit(config, data, 0, "cpu")
    now = {key: value for key, value in history.curves[-1].items() if key != "step"}
    pin = json.loads(PINS.read_text())[f"{name} on sequences"][str(method_class(name).revision)]
    assert now == pytest.approx(pin, rel=2e-3)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        fail_at(patched, 2)
        fit(config, data, 0, "cpu", tmp_path / "run.pt", save_every=0)
    same_weights(whole, fit(config, data, 0, "cpu", tmp_path / "run.pt")[0])


def test_a_method_for_images_refuses_exams(data):
    with pytest.raises(InputError, match="reads single images"):
        fit(tiny("multiheads"), data)


def test_a_shuffled_table_gives_the_same_model(retina, clinic, model, tmp_path):
    copy = shutil.copytree(clinic, tmp_path / "clinic")
    read(copy / "labels.csv").sample(frac=1, random_state=0).to_csv(
        copy / "labels.csv", index=False
    )
    printed = retina("train", copy, "--out", tmp_path, "--recipe", "exam-scan", *SMOKE)
    assert "12 train, 4 val, 4 test" in printed and "copy within" not in printed
    assert weights(tmp_path) == weights(model)
    assert "one answer per exam" in (model / "model_card.md").read_text(encoding="utf-8")


def test_a_table_a_folder_and_a_file_of_frames_agree(retina, clinic, model, tmp_path):
    assert "4 exams" in retina("evaluate", model, clinic, "--out", tmp_path, "--device", "cpu")
    scored = pd.read_csv(tmp_path / "predictions.csv").set_index("exam")
    auc = pd.read_csv(tmp_path / "metrics.csv").query("metric == 'AUC'").iloc[0]
    assert list(scored.index) == ["E00008", "E00009", "E00018", "E00019"] and auc["images"] == 4
    assert auc["value"] == pytest.approx(
        roc_auc_score(scored["true_pattern"] == "leakage", scored["p_pattern_leakage"])
    )

    folders = [clinic / "synthetic" / exam for exam in scored.index]
    for folder in folders:
        first, *others = map(Image.open, sorted(folder.iterdir(), key=lambda file: int(file.stem)))
        first.save(tmp_path / f"{folder.name}.tif", save_all=True, append_images=others)
    for paths in ([clinic], [clinic / "labels.csv"], folders, sorted(tmp_path.glob("*.tif"))):
        table = pd.concat(predictions(load_model(model), paths))
        table = table.set_index(table["exam"].str.extract(r"(E\d{5})")[0]).loc[scored.index]
        assert table["frames"].tolist() == scored["frames"].tolist()
        np.testing.assert_allclose(
            table["p_pattern_leakage"], scored["p_pattern_leakage"], atol=1e-6
        )


def test_a_faulty_exam_gets_a_status_and_spoils_no_other(retina, clinic, model, tmp_path):
    series, loaded = angiogram_series(0, 64, 2, True), load_model(model)
    for name, frame in zip(["1", "2", "black"], [*series, 0 * series[0]], strict=True):
        Image.fromarray(frame).save(tmp_path / f"{name}.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "1.png").read_bytes()[:300])
    rows = "1,a,1 2,a,2 1,b,1 cut,b,2 2,b,3 1,c,1 2,c, black,d, black,e,0 1,e,1 gone,f,1"
    (tmp_path / "labels.csv").write_text("\n".join(["image,exam,time", *rows.split()]))
    retina("predict", model, tmp_path, "--out", tmp_path / "p.csv")
    table = read(tmp_path / "p.csv")
    assert table["status"].tolist() == ["ok", "truncated", "no time", "blank", "ok", "missing"]
    assert (table["pattern"] != "").tolist() == (table["status"] == "ok").tolist()
    assert "cut.png" in table["note"][1] and "--skip-unreadable" in table["note"][1]
    retina("predict", model, tmp_path, "--out", tmp_path / "q.csv", "--skip-unreadable")
    table = pd.read_csv(tmp_path / "q.csv")
    assert table["p_pattern_leakage"][1] == pytest.approx(table["p_pattern_leakage"][0], abs=1e-6)
    assert table["frames"].tolist() == [2, 2, 0, 1, 2, 0] and "cut.png" in table["note"][1]

    pixels = [prepare(tmp_path / f"{name}.png", loaded.preparation) for name in "12"]
    assert loaded.exam_probabilities(pixels)[0] == pytest.approx(
        table["p_pattern_leakage"][0], abs=1e-6
    )
    with pytest.raises(InputError, match="at least one frame"):
        loaded.exam_probabilities([])
    (tmp_path / "empty").mkdir()
    assert "no images" in retina(
        "predict", model, tmp_path / "empty", "--out", tmp_path / "r.csv", status=2
    )


def test_an_unreadable_frame_stops_evaluation_unless_skipped(retina, clinic, model, tmp_path):
    copy = shutil.copytree(clinic, tmp_path / "clinic")
    files = list((copy / "synthetic" / "E00008").iterdir())
    files[0].write_text("lost")
    assert "--skip-unreadable" in retina("evaluate", model, copy, "--out", tmp_path, status=2)
    retina("evaluate", model, copy, "--out", tmp_path, "--skip-unreadable")
    assert pd.read_csv(tmp_path / "predictions.csv")["frames"][0] == len(files) - 1
