import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import chi2_contingency

from retina_lib.data import duplicates
from retina_lib.data.audit import Survey, audit, survey_images
from retina_lib.data.drawing import angiogram, fundus, oct_scan
from retina_lib.data.duplicates import compare, find_matches
from retina_lib.data.tasks import DR_GRADE, Task
from retina_lib.errors import InputError

AMD = [Task("amd")]
NOTHING_SEEN = Survey([], [], [], [], {})


@pytest.fixture
def table(tmp_path):
    """A clean table whose two splits use the same four file names."""
    splits = ["train"] * 4 + ["test"] * 4
    paths = [tmp_path / split / f"{i % 4}.png" for i, split in enumerate(splits)]
    for i, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(fundus(i, 200).image).save(path)
    columns = {"image": map(str, paths), "source": "a", "patient": list("11223344")}
    return pd.DataFrame(columns).assign(split=splits, amd=[0, 1] * 4).set_axis([7] * 8)


def found(report):
    return {f.kind: (f.severity, f.rows) for f in report.findings}


def labels_only(tasks, **columns):
    table = pd.DataFrame({"image": "a.png", "source": "a", "split": "train"} | columns)
    return audit(table, tasks, NOTHING_SEEN)


def test_a_clean_table(table):
    report = audit(table, AMD)
    report.raise_on_leakage()
    assert not report.findings and report.to_frame().empty and "no leakage" in str(report)


COPIES = {
    "renamed": lambda p: p,
    "resized": lambda p: p.resize((140, 140)),
    "stretched": lambda p: p.resize((300, 220)),
    "mirrored": lambda p: p.transpose(Image.FLIP_LEFT_RIGHT),
    "upside down": lambda p: p.rotate(180),
    "margins": lambda p: p.crop((-90, -20, 260, 230)),
    "darker and grey": lambda p: p.point(lambda v: 0.7 * v).convert("L"),
}


@pytest.mark.parametrize("change", COPIES)
def test_a_copy_in_another_split_is_leakage(table, change):
    paths = table["image"].tolist()
    COPIES[change](Image.open(paths[0])).save(paths[6], "JPEG", quality=90)
    report = audit(table, AMD)
    assert found(report) == {"copy across splits": ("leakage", [0, 6])}
    assert report.to_frame()["image"].tolist() == [paths[0], paths[6]]
    with pytest.raises(InputError, match=r"0.png \(a, train\), 2.png \(a, test\)"):
        report.raise_on_leakage()


def test_copies_in_one_split_are_warnings(table):
    paths = table["image"].tolist()
    shutil.copy(paths[0], paths[1])
    paths[6] = paths[4]
    report = audit(table.assign(image=paths, source=list("aaaaaabb")), AMD)
    assert found(report) == {
        "copy within a source": ("warning", [0, 1]),
        "conflicting labels": ("warning", [0, 1]),
        "copy across sources": ("warning", [4, 6]),
    }
    unknown = table.assign(amd=[0, None, 0, 1, 0, 1, 0, 1])
    assert list(found(audit(unknown, AMD))) == ["copy within a source"]


def test_a_repeat_is_a_warning_and_stays_together(table):
    paths = table["image"].tolist()
    Image.open(paths[1]).rotate(2.6, Image.BICUBIC).save(paths[5])
    survey = survey_images(table[["image"]])
    assert survey.together == [[1, 5]]
    assert found(audit(table, AMD, survey)) == {"repeat across splits": ("warning", [1, 5])}


def test_frames_of_one_file_in_two_splits(table, tmp_path):
    paths = table["image"].tolist()
    Image.open(paths[0]).save(tmp_path / "s.tif", append_images=[Image.open(paths[4])], save_all=1)
    paths[0], paths[4] = f"{tmp_path}/s.tif#1", f"{tmp_path}/s.tif#2"
    assert found(audit(table.assign(image=paths), AMD)) == {
        "file across splits": ("leakage", [0, 4])
    }


def test_bad_files_are_reported_and_match_nothing(table):
    paths = table["image"].tolist()
    for i in (0, 4):
        Image.new("RGB", (50, 50)).save(paths[i])
        paths[i + 1] += ".absent"
    assert found(audit(table.assign(image=paths), AMD)) == {
        "blank": ("warning", [0, 4]),
        "unreadable": ("warning", [1, 5]),
    }
    assert found(audit(table.assign(image=paths[1]), AMD))["unreadable"][1] == list(range(8))


@given(
    st.lists(
        st.tuples(
            st.sampled_from("ab"),
            st.sampled_from(["1", "01", None]),
            st.sampled_from(["train", "val", None]),
        ),
        min_size=1,
        max_size=8,
    )
)
def test_patients_are_keyed_by_source(rows):
    sources, patients, splits = zip(*rows, strict=True)
    report = labels_only([], source=sources, patient=patients, split=splits)
    leaked = [
        i for i, (s, p, _) in enumerate(rows) if p and {(s, p, "train"), (s, p, "val")} <= set(rows)
    ]
    assert report.leaks == bool(leaked) == ("LEAKAGE" in str(report))
    assert [row for finding in report.findings for row in finding.rows] == leaked


def test_exams_count_where_patients_are_unknown():
    columns = {"exam": list("1122"), "patient": [None, None, "a", "b"]}
    report = labels_only([], split=["train", "test"] * 2, **columns)
    assert found(report) == {"exam across splits": ("leakage", [0, 1])}


def test_missing_classes():
    report = labels_only(
        [*AMD, Task("pm"), DR_GRADE],
        split=["train"] * 5 + ["val"] * 3,
        amd=[1, None] * 4,
        dr_grade=[0, 1, 2, 3, 4, 0, 1, 2],
    )
    assert not report.leaks and report.to_frame()["row"].isna().all()
    assert [f.message.split(",")[0] for f in report.findings] == [
        "amd has only the class 1",
        "pm has no labels",
        "val has no dr_grade of class 3",
    ]


@pytest.mark.parametrize(
    ("size", "positives"), [(100, 20), (100, 45), (100, 46), (100, 90), (10, 6)]
)
def test_labels_tied_to_a_source(size, positives):
    counts = np.array([[size - size // 10, size // 10], [size - positives, positives]])
    test = chi2_contingency(counts, correction=False)
    labels = np.repeat([0, 1, 0, 1], counts.ravel())
    report = labels_only(AMD, source=["a"] * size + ["b"] * size, amd=labels)
    tied = test.statistic / (2 * size) >= 0.15 and test.pvalue < 0.01
    assert list(found(report)) == ["label tied to source"] * int(tied)
    assert not tied or f"amd is 1 in 10% of a, {positives}% of b" in str(report)


def test_thumbnails_that_merely_resemble_each_other_are_not_copies():
    def thumbnail(image):
        return cv2.resize(cv2.resize(image, (20, 20), interpolation=cv2.INTER_AREA), (128, 128))

    eye = fundus(0, 128).image
    turned = np.array(Image.fromarray(eye).rotate(4))
    assert compare(thumbnail(eye), thumbnail(turned)) != "copy"
    assert compare(thumbnail(eye), thumbnail(eye)[:, ::-1].copy()) == "copy"


@pytest.mark.parametrize("draw", [fundus, angiogram, oct_scan])
def test_the_forest_finds_whole_families_and_no_strangers(draw, monkeypatch):
    monkeypatch.setattr(duplicates, "LEAF", 16)
    originals = np.stack([draw(seed, 128).image for seed in range(40)])
    noise = np.random.default_rng(0).normal(0, 0.01, originals.shape)
    noisy = (originals * (0.9 + noise)).clip(0, 255).astype(np.uint8)
    family = [originals, originals[:, :, ::-1], noisy, noisy[:, ::-1], noisy]
    matches = find_matches(np.concatenate(family))
    assert matches.copies.tolist() == list(range(40)) * 5 and not len(matches.repeats)


def real_table(*folders):
    tables = [(folder, pd.read_csv(folder / "labels.csv", dtype=str)) for folder in folders]
    return pd.concat(t.assign(image=f"{f}/images/" + t["image"], source=f.name) for f, t in tables)


def test_the_two_angiography_sets_leak_only_together(real_data):
    folders = [real_data / "angiography" / name for name in ("ffa_diagnosis", "ffa_phase")]
    cases = {f.kind: len(f.cases) for f in audit(real_table(*folders), []).findings}
    assert cases == {"copy across splits": 15, "copy across sources": 20}
    assert not any(audit(real_table(folder), []).leaks for folder in folders)


def test_real_look_alikes_are_not_leakage(real_data):
    """These sources hold featureless cataracts and eyes that were photographed twice."""
    folders = [real_data / "fundus" / name for name in ("kaggle_cat", "kaggle_hr", "hygd", "hrf")]
    assert list(found(audit(real_table(*folders), []))) == ["repeat across splits"]
