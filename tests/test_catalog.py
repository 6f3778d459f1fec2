import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

from retina_lib.data.catalog import CATALOG
from retina_lib.data.downloads import find_dataset
from retina_lib.data.inference import infer_tasks
from retina_lib.data.labels import read_labels
from retina_lib.data.odir import eye_labels
from retina_lib.data.sources import read_data
from retina_lib.data.tasks import SCREENING_TASKS, encode
from retina_lib.errors import InputError, Unavailable

pytestmark = pytest.mark.filterwarnings("ignore:.*is not as published")
SCREENING = [task.name for task in SCREENING_TASKS]


def build(root, files):
    """Write files: None is an empty picture, a Path is copied, and text may become a workbook."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copyfile(content, path)
        elif path.suffix == ".xlsx":
            book = openpyxl.Workbook()
            for line in content.splitlines():
                book.active.append([int(c) if c.isdigit() else c for c in line.split(",")])
            book.save(path)
        else:
            path.write_text(content or "", encoding="utf-8")
    return root


def pictures(folder, names, suffix=""):
    return {f"{folder}/{name}{suffix}": None for name in names}


def summary(table, name):
    """The split and the class indices of each file."""
    labels = encode(table, CATALOG[name].tasks).tolist()
    return dict(
        zip(table["image"], zip(table["split"].fillna(""), labels, strict=True), strict=True)
    )


ODIR_HEAD = "ID,Left-Fundus,Right-Fundus,Left-Diagnostic Keywords,Right-Diagnostic Keywords,C\n"
HRDC = "2-Hypertensive Retinopathy Classification"
NORMAL, CATARACT = [1, 0, 0, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0, 0]

# Text or a path is a label file. A pair is a picture's split and labels; None is one to ignore.
MINIATURES = {
    "ddr": {
        "DR_grading/train.txt": "007-1.jpg 4\n007-2.jpg 5\n",
        "DR_grading/train/007-1.jpg": ("train", [4]),
        "DR_grading/train/007-2.jpg": None,
        "DR_grading/valid.txt": "2017.jpg 0\n",
        "DR_grading/valid/2017.jpg": ("val", [0]),
        "DR_grading/test.txt": "2018.jpg 1\n",
        "DR_grading/test/2018.jpg": ("test", [1]),
    },
    "ddr from Kaggle": {
        "DR_grading.csv": "id_code,diagnosis\n2017.jpg,2\n",
        "DR_grading/DR_grading/2017.jpg": ("", [2]),
    },
    "refuge2": {
        "Train/REFUGE1-train/Training400/Glaucoma/g0001.jpg": ("train", [1]),
        "Train/REFUGE1-train/Training400/Non-Glaucoma/n0001.jpg": ("train", [0]),
        "Train/REFUGE1-val/Fovea_locations.xlsx": "ID,ImgName,Glaucoma Label\n1,V0001.jpg,0",
        "Train/REFUGE1-val/REFUGE-Validation400/V0001.jpg": ("train", [0]),
        "Train/REFUGE1-test/Glaucoma_label_and_Fovea_location.xlsx": (
            "ImgName,Label(Glaucoma=1)\nT0001.jpg,1"
        ),
        "Train/REFUGE1-test/Test400/T0001.jpg": ("train", [1]),
        "Validation/glaucoma.csv": "FileName,Glaucoma Risk\nV0001.jpg,1\n",
        "Validation/Images/V0001.jpg": ("val", [1]),
        "Test/task1.xls": Path(__file__).parent / "fixtures/names_and_labels.xls",
        "Test/refuge2-test/T0001.jpg": ("test", [0]),
        "Test/refuge2-test/T0002.jpg": ("test", [1]),
    },
    "adam": {
        "Train/Training-image-400/AMD/A0001.jpg": ("train", [1]),
        "Train/Training-image-400/Non-AMD/N0001.jpg": ("train", [0]),
        "Validation/validation_classification_GT.txt": "V0001.jpg 0\n",
        "Validation/image/V0001.jpg": ("val", [0]),
        "Test/test_classification_GT.txt": "T0001.jpg  1\n",
        "Test/Test-image-400/T0001.jpg": ("test", [1]),
    },
    "palm": {
        "Training/Classification Labels.xlsx": "imgName,Label\nH0001.jpg,0",
        "Training/Images/H0001.jpg": ("train", [0]),
        "Validation/Classification Labels.xlsx": "imgName,Label\nV0001.jpg,1",
        "Validation/Images/V0001.jpg": ("val", [1]),
        "Testing/Classification Labels.xlsx": "imgName,Label\nT0001.jpg,1",
        "Testing/Images/T0001.jpg": ("test", [1]),
        "Testing/Lesion Masks/Atrophy/T0001.png": None,
    },
    "palm from the challenge": {
        "PALM-Training400/PALM-Training400/H0001.jpg": ("train", [0]),
        "PALM-Training400/PALM-Training400/P0001.jpg": ("train", [1]),
        "PALM-Validation-GT/PM_Label_and_Fovea_Location.xlsx": "imgName,Label\nV0001.jpg,1",
        "PALM-Validation400/V0001.jpg": ("val", [1]),
    },
    "kaggle_cat": {
        "dataset/1_normal/NL_001.png": ("", [1, 0, 0]),
        "dataset/2_cataract/cataract_001.png": ("", [0, 0, 1]),
        "dataset/2_glaucoma/Glaucoma_001.png": ("", [0, 1, 0]),
        "dataset/3_retina_disease/Retina_001.png": ("", [0, 0, 0]),
    },
    "kaggle_hr": {
        f"{HRDC}/2-Groundtruths/HRDC {HRDC[2:]} Training Labels.csv": (
            "Image,Hypertensive Retinopathy\n00031382.png,0\n"
        ),
        f"{HRDC}/1-Images/1-Training Set/00031382.png": ("", [0]),
        "1-Hyp/2-Groundtruths/HRDC Hypertensive Classification Training Labels.csv": (
            "Image,Hypertensive\n00031382.png,1\n"
        ),
        "1-Hyp/1-Images/1-Training Set/00031382.png": None,
    },
    "rfmid": {
        "2. Groundtruths/a. RFMiD_Training_Labels.csv": "ID,Disease_Risk,ARMD\n1,0,0\n",
        "1. Original Images/a. Training Set/1.png": ("train", [1, 0]),
        "2. Groundtruths/c. RFMiD_Testing_Labels.csv": "ID,Disease_Risk,ARMD\n1,1,1\n",
        "1. Original Images/c. Testing Set/1.png": ("test", [0, 1]),
    },
    "aptos": {
        "train.csv": "id_code,diagnosis\n0012e4,3\n",
        "test.csv": "id_code\n0005cf\n",
        "train_images/0012e4.png": ("", [3]),
        "test_images/0005cf.png": None,
    },
    "origa": {"OrigaList.csv": "Filename,Glaucoma\n001.jpg,1\n", "Images/001.jpg": ("", [1])},
    "hpmi": {"a/PM_IMG2976.jpg": ("", [1]), "b/HM_IMG0649.jpg": ("", [0])},
    "odir": {
        "Training Set/Annotation/training annotation (English).xlsx": (
            ODIR_HEAD + "0,0_left.jpg,0_right.jpg,cataract,normal fundus,1"
        ),
        "Training Set/Images/0_left.jpg": ("train", CATARACT),
        "Training Set/Images/0_right.jpg": ("train", NORMAL),
        "Off-site Test Set/Annotation/off-site test annotation (English).xlsx": (
            ODIR_HEAD + "9,9_left.jpg,9_right.jpg,no fundus image,cataract,1"
        ),
        "Off-site Test Set/Images/9_left.jpg": None,
        "Off-site Test Set/Images/9_right.jpg": ("test", CATARACT),
    },
    "odir from the challenge": {
        "ODIR-5K_Training_Annotations(Updated)_V2.xlsx": (
            ODIR_HEAD + "0,0_left.jpg,0_right.jpg,cataract,normal fundus,1"
        ),
        "ODIR-5K_Training_Dataset/0_left.jpg": ("", CATARACT),
    },
    "odir from Kaggle": {
        "ODIR-5K/data.xlsx": ODIR_HEAD + "0,0_left.jpg,0_right.jpg,cataract,normal fundus,1",
        "ODIR-5K/Training Images/0_left.jpg": ("", CATARACT),
        "ODIR-5K/Testing Images/937_left.jpg": None,
    },
    "oct_c8": {
        "train/CSR/csr_train_1001.jpg": ("train", [2]),
        "train/DRUSEN/drusen_train_1001.jpg": ("train", [5]),
        "test/CSR/csr_test_1001.jpg": ("test", [2]),
    },
    "siim_acr": {
        "train-rle.csv": "ImageId, EncodedPixels\n1.2.3, -1\n1.2.4,5 2\n1.2.4,9 1\n",
        "dicom-images-train/s/t/1.2.3.dcm": ("train", [0]),
        "dicom-images-test/s/t/1.2.4.dcm": ("test", [1]),
    },
    "eyepacs": {
        "trainLabels.csv": "image,level\n10_left,2\n",
        "train/10_left.jpeg": ("", [2]),
        "retinopathy_solution.csv": "image,level,Usage\n1_left,0,Private\n",
        "test/1_left.jpeg": ("test", [0]),
    },
    "hrf": {
        "images/01_dr.JPG": ("", [0, -1, -1]),
        "images/01_g.jpg": ("", [0, 1, -1]),
        "images/01_h.jpg": ("", [1, 0, 0]),
        "manual1/01_h.tif": None,
    },
}


def miniature(folder, case):
    files = MINIATURES[case]
    build(
        folder,
        {name: text if isinstance(text, str | Path) else None for name, text in files.items()},
    )
    return {str(folder / name): row for name, row in files.items() if isinstance(row, tuple)}


@pytest.mark.parametrize("case", MINIATURES)
def test_a_download_is_recognised(tmp_path, case):
    name, expected = case.split()[0], miniature(tmp_path / "archive [1]/wrapper", case)
    with pytest.warns(UserWarning, match="images instead of"):
        table = read_data(tmp_path)
    assert (summary(table, name), set(table["source"])) == (expected, {name})
    with pytest.raises(Unavailable, match=r"incomplete.*Download it from https"):
        find_dataset(name, tmp_path)


def test_datasets_below_one_root_do_not_mix(tmp_path):
    names = [case for case in MINIATURES if case in CATALOG]
    expected = {name: miniature(tmp_path / f"folder {i}", name) for i, name in enumerate(names)}
    for name in names:
        assert set(find_dataset(name, tmp_path, partial=True)["image"]) == set(expected[name])
    with pytest.raises(InputError, match="several datasets"):
        read_data(tmp_path)


@pytest.mark.parametrize("name", CATALOG)
def test_an_absent_dataset_says_where_to_get_it(tmp_path, name):
    with pytest.raises(Unavailable, match="Download it from https") as error:
        find_dataset(name, tmp_path / "nothing")
    assert CATALOG[name].where in str(error.value)


def test_a_second_copy_and_an_own_table(tmp_path):
    expected = miniature(tmp_path / "a", "aptos")
    miniature(tmp_path / "b", "aptos")
    assert summary(read_data(tmp_path), "aptos") == expected
    build(tmp_path, {"a/labels.csv": "image,haze\n0012e4,1\n"})
    assert read_data(tmp_path / "a")[["source", "haze"]].values.tolist() == [["a", 1]]


def test_a_label_outside_the_policy_names_its_file(tmp_path):
    build(tmp_path, {"train.csv": "id_code,diagnosis\na,7\n", "train_images/a.png": None})
    with pytest.raises(InputError, match=r"train\.csv.*'7'"):
        read_data(tmp_path)


def test_the_manual_lists_every_dataset():
    page = (Path(__file__).parent.parent / "docs/datasets.md").read_text(encoding="utf-8")
    for name, entry in CATALOG.items():
        row = next(line for line in page.splitlines() if line.startswith(f"| `{name}` |"))
        assert entry.where.split()[0] in row
        assert f"| {entry.evidence} | {entry.policy} |" in row


@pytest.mark.parametrize(
    ("keywords", "labels"),
    [
        ("Normal Fundus，lens dust", NORMAL),
        ("normal fundus,drusen", [0] * 7),
        ("suspected cataract，myopic maculopathy", [0, 0, None, 0, 0, 1, 0]),
        ("hypertensive retinopathy", [0, 0, 0, 0, 1, 0, 0]),
        ("suspected moderate non proliferative retinopathy", [0] * 6 + [None]),
        ("diabetic retinopathy，mild nonproliferative retinopathy", [0] * 6 + [1]),
        ("image offset", [None] * 7),
    ],
)
def test_odir_keywords(keywords, labels):
    assert list(eye_labels(keywords).values()) == labels


# Several sources


def test_sources_combine(tmp_path):
    build(
        tmp_path,
        {
            "a/data/labels.csv": "image,patient,amd,label\n1.jpg,1,1,Normal\n",
            "a/data/1.jpg": None,
            "b/data/normal/1.jpg": None,
            "b/data/cnv/1.jpg": None,
            "c/b/data/mine.tsv": "image\tsource\tamd\n1\tdata\t-1\n",
            "c/b/data/1.jpg": None,
        },
    )
    paths = [tmp_path / name for name in ["a/data", "b/data", "c/b/data/mine.tsv"]]
    table = read_data(paths, minus_one="negative")
    assert table["source"].tolist() == ["a-data", "b-data", "b-data", "b-data-2"]
    assert encode(table, infer_tasks(table)).tolist() == [[1, 0], [-1, 1], [-1, 0], [0, -1]]
    with pytest.raises(InputError, match="given twice"):
        read_data([paths[0], paths[0] / "labels.csv"])


def test_paths_named_after_splits_are_one_source(tmp_path):
    files = pictures("x", ["train/0/a", "train/1/b", "test/0/c", "test/1/d"], ".jpg")
    build(tmp_path, files | {"x/train.csv": "image,amd\na,1\n", "x/test.csv": "image,amd\nc,0\n"})
    for names in (["train", "test"], ["train.csv", "test.csv"]):
        table = read_data(tmp_path / "x" / name for name in names)[["source", "split"]]
        assert table.drop_duplicates().values.tolist() == [["x", "train"], ["x", "test"]]


@pytest.mark.filterwarnings("ignore:.*were not found")
def test_data_that_is_not_there(tmp_path):
    with pytest.raises(InputError, match="no label table or folder"):
        read_data(tmp_path / "typo")
    with pytest.raises(InputError, match="None of the labelled images"):
        read_data(build(tmp_path, {"labels.csv": "image,amd\na.jpg,1\n"}))


def test_a_medmnist_file_is_unpacked_once(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (2, 4, 4), dtype=np.uint8)
    arrays = {"images": images, "labels": [[0, 1], [1, 1]]}
    path = tmp_path / "chestmnist.npz"
    np.savez(
        path, **{f"{s}_{key}": arrays[key] for s in ["train", "val", "test"] for key in arrays}
    )
    table = read_data(path)
    assert table[["label_0", "label_1"]].values.tolist() == arrays["labels"] * 3
    kept, lost = (Path(image) for image in table["image"][:2])
    inode = kept.stat().st_ino
    lost.unlink()
    pd.testing.assert_frame_equal(read_data(path), table)
    assert kept.stat().st_ino == inode
    assert (np.asarray(Image.open(lost)) == images[1]).all()
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="download it again"):
        read_data(path)
    np.savez(path, rnflt=images)
    with pytest.raises(InputError, match="train_images"):
        read_data(path)


# Real label files, with empty pictures


@pytest.fixture
def fundus(real_data):
    return real_data / "fundus/layouts"


def authors(fundus, folder, name):
    table = pd.read_csv(fundus / folder / "psscreen_v1" / name)
    return table.set_index(table.columns[0])


def lists(fundus, folder):
    return {f"PSScreen/{path.name}": path for path in (fundus / folder / "psscreen_v1").iterdir()}


def by_name(table):
    return table.set_index(table["image"].map(lambda image: Path(image).name))


def test_rfmid_agrees_with_the_authors(fundus, tmp_path):
    top = "Test_Set/Test_Set"
    build(tmp_path, pictures(f"{top}/Test", range(1, 641), ".png"))
    build(tmp_path, {f"{top}/RFMiD_Testing_Labels.csv": fundus / "rfmid/RFMiD_Testing_Labels.csv"})
    table, theirs = find_dataset("rfmid", tmp_path), authors(fundus, "rfmid", "RFMiD_dataset.csv")
    assert (
        by_name(table).loc[theirs.index, ["normal", "amd"]].values.tolist()
        == theirs[["N", "A"]].values.tolist()
    )
    assert (table["normal"].sum(), table["amd"].sum()) == (134, 31)


def test_origa_and_hpmi_agree_with_the_authors(fundus, tmp_path):
    origa, hpmi = (
        authors(fundus, "origa", "ORIGA_dataset.csv"),
        authors(fundus, "hpmi", "HPMI_dataset.csv"),
    )
    build(tmp_path, pictures("ORIGA/ORIGA/Images", origa.index) | pictures("HPMI", hpmi.index))
    build(tmp_path, {"glaucoma.csv": fundus / "origa/glaucoma.csv"})
    assert by_name(find_dataset("origa", tmp_path))["glaucoma"].to_dict() == origa["G"].to_dict()
    assert by_name(find_dataset("hpmi", tmp_path))["pm"].to_dict() == hpmi["M"].to_dict()


def test_idrid_and_hygd_agree_with_the_samples(fundus, real_data, tmp_path):
    for part, count in [("a. Training Set", 413), ("b. Testing Set", 103)]:
        names = [f"IDRiD_{i + 1:03}.jpg" for i in range(count)]
        build(tmp_path, pictures(f"idrid/1. Original Images/{part}", names))
    build(tmp_path, {f"idrid/2. Groundtruths/{p.name}": p for p in fundus.glob("idrid/*.csv")})
    table = by_name(find_dataset("idrid", tmp_path))
    ours = dict(zip(table["split"] + "_" + table.index, table["dr_grade"], strict=True))
    sample = by_name(read_labels(real_data / "fundus/idrid"))["dr_grade"].dropna()
    sample = sample[~sample.index.str.startswith("seg")]
    assert len(sample) > 400
    assert sample.to_dict().items() <= ours.items()

    build(tmp_path, pictures("hygd/Images", pd.read_csv(fundus / "hygd/Labels.csv")["Image Name"]))
    build(tmp_path, {"hygd/Labels.csv": fundus / "hygd/Labels.csv"})
    ours = by_name(read_data(tmp_path / "hygd"))["glaucoma"]
    sample = by_name(read_labels(real_data / "fundus/hygd"))["glaucoma"]
    assert (len(ours), ours.sum()) == (747, 548)
    assert sample.to_dict().items() <= ours.to_dict().items()


def test_kaggle_cat_follows_the_authors_lists(fundus, tmp_path):
    folders = {"NL": "1_normal", "ca": "2_cataract", "Gl": "2_glaucoma", "Re": "3_retina_disease"}
    theirs = {
        s: authors(fundus, "kaggle_cat", name) for s, name in CATALOG["kaggle_cat"].lists.items()
    }
    build(tmp_path, {f"{folders[n[:2]]}/{n}": None for t in theirs.values() for n in t.index})
    assert "our own" in find_dataset("kaggle_cat", tmp_path).attrs["notes"][1]
    table = by_name(find_dataset("kaggle_cat", build(tmp_path, lists(fundus, "kaggle_cat"))))
    assert "authors' lists" in table.attrs["notes"][1]
    assert table["split"].to_dict() == {n: s for s, t in theirs.items() for n in t.index}
    train = theirs["train"]
    assert (encode(table.loc[train.index], SCREENING_TASKS)[:, :6] == train.values[:, :6]).all()
    assert table["dr_grade"].count() == 180
    (tmp_path / "PSScreen/CAT_validset.csv").unlink()
    with pytest.raises(Unavailable, match=r"CAT_validset\.csv is missing"):
        find_dataset("kaggle_cat", tmp_path)


def test_ddr_takes_its_split_and_grades_from_the_lists(fundus, tmp_path):
    train = authors(fundus, "ddr", "DDR_trainset.csv")[:200]
    test = authors(fundus, "ddr", "DDR_testset.csv")[::20]
    names = [*train.index, *test.index, "unlisted.jpg"]
    text = "".join(f"{name} 0\n" for name in names)
    build(tmp_path, pictures("DR_grading/train", names) | {"DR_grading/train.txt": text})
    build(tmp_path, lists(fundus, "ddr"))
    with pytest.warns(UserWarning, match="12,134 images of the authors' lists are absent"):
        table = find_dataset("ddr", tmp_path, partial=True)
    assert table["dr_grade"].tolist() == [*train.values[:, 6:].argmax(axis=1), *test["D"]]
    assert table["split"].tolist() == ["train"] * len(train) + ["test"] * len(test)


@pytest.fixture
def odir(fundus, tmp_path):
    rows = pd.read_csv(fundus / "odir/full_df.csv")
    build(tmp_path, pictures("preprocessed_images", [*rows["Left-Fundus"], *rows["Right-Fundus"]]))
    return build(tmp_path, {"full_df.csv": fundus / "odir/full_df.csv"})


def test_the_odir_rule_agrees_with_the_samples_and_the_patients_flags(fundus, real_data, odir):
    table = by_name(find_dataset("odir", odir, partial=True))
    sample = by_name(read_labels(real_data / "fundus/odir"))
    shared = table.index.intersection(sample.index)
    assert len(shared) > 250
    ours, theirs = (encode(rows.loc[shared], SCREENING_TASKS) for rows in (table, sample))
    # The sample blanks labels on which copies of a photograph disagree.
    assert set(theirs[ours != theirs]) == {-1}
    assert shared[(ours != theirs).any(axis=1)].tolist() == ["32_right.jpg"]
    assert table.groupby("patient")["split"].nunique().max() == 1
    flags = pd.read_csv(fundus / "odir/full_df.csv", dtype={"ID": str}).set_index("ID")
    for name, letter in zip(SCREENING[1:], "GCAHMD", strict=True):
        assert flags.loc[table.loc[table[name].fillna(0) > 0, "patient"], letter].all()


def test_odir_with_the_authors_lists(fundus, odir):
    drawn = by_name(find_dataset("odir200x3", odir, partial=True))
    assert "Our own draw" in drawn.attrs["notes"][0]
    theirs = authors(fundus, "odir", "ODIR_testset.csv")
    build(odir, pictures("ODIR-5K/Testing Images", theirs.index) | lists(fundus, "odir"))
    table = find_dataset("odir", odir, partial=True)
    assert (
        encode(table[table["split"] == "test"], SCREENING_TASKS).tolist() == theirs.values.tolist()
    )
    assert set(table["split"]) == {"train", "val", "test"}

    listed = by_name(find_dataset("odir200x3", odir, partial=True))[["normal", "cataract", "pm"]]
    shared = listed.index.intersection(drawn.index)
    assert len(shared) > 30
    assert (listed.loc[shared] - drawn.loc[shared, listed.columns]).abs().sum().sum() == 0


def test_harvard_gdp(real_data, tmp_path):
    build(tmp_path, pictures("RNFLT", [f"data_{i + 1:04}.npz" for i in range(1000)]))
    build(tmp_path, {"ReadMe/data_summary.csv": real_data / "layouts/harvard-gdp/data_summary.csv"})
    counts = read_data(tmp_path).groupby("split")["glaucoma"].agg(["size", "sum"])
    assert counts.loc[["train", "test"]].values.tolist() == [[600, 264], [400, 179]]
    table = find_dataset("harvard_gdp_progression", tmp_path)
    counts = table.groupby("split")["progression"].agg(["size", "sum"])
    assert counts.loc[["train", "test"]].values.tolist() == [[300, 88], [200, 60]]


def test_chexpert(real_data, tmp_path):
    files = {name: real_data / "layouts/chexpert" / f"{name}.csv" for name in ["train", "valid"]}
    rows = pd.concat(map(pd.read_csv, files.values()), ignore_index=True)
    build(tmp_path, dict.fromkeys(rows["Path"]))
    build(tmp_path, {f"CheXpert-v1.0-small/{name}.csv": path for name, path in files.items()})
    table = read_data(tmp_path)
    theirs = rows.set_index(f"{tmp_path}/" + rows["Path"]).loc[table["image"]]
    assert table["effusion"].fillna(-1).tolist() == theirs["Pleural Effusion"].fillna(-1).tolist()
    assert table.loc[table["split"] == "train", "normal"].nunique() == 2
    assert (table["patient"][0], table["split"].eq("val").sum()) == ("patient00001", 234)


def test_chestxray14_and_siim(real_data, tmp_path):
    folder = real_data / "layouts/chestxray14"
    rows = pd.read_csv(folder / "Data_Entry_2017_v2020.csv")
    build(tmp_path / "nih", pictures("images_001/images", rows["Image Index"]))
    table = read_data(build(tmp_path / "nih", {path.name: path for path in folder.iterdir()}))
    assert table["effusion"].tolist() == rows["Finding Labels"].str.contains("Effusion").tolist()
    assert table["normal"].tolist() == rows["Finding Labels"].eq("No Finding").tolist()
    assert table.groupby("patient")["split"].nunique().eq(1).all()
    assert set(table["split"]) == {"train", "test"}

    file = real_data / "layouts/siim-acr/train-rle.csv"
    rows = pd.read_csv(file, skipinitialspace=True)
    build(tmp_path / "siim", pictures("all", rows["ImageId"], ".dcm") | {file.name: file})
    table = read_data(tmp_path / "siim")
    assert len(table) == rows["ImageId"].nunique()
    assert table["pneumothorax"].eq(0).sum() == rows["EncodedPixels"].eq("-1").sum()


def test_real_pictures(real_data):
    table = find_dataset("retinamnist", real_data / "retinamnist")
    assert table.loc[table["split"] == "test", "dr_grade"].value_counts().sort_index().tolist() == [
        174,
        46,
        92,
        68,
        20,
    ]
    assert len(read_data(real_data / "layouts/oct-c8")) == 14
    samples = sorted(path.parent for path in real_data.glob("fundus/*/labels.csv"))
    table = read_data(samples)
    assert table["source"].unique().tolist() == [path.name for path in samples]
    assert set(infer_tasks(table)) == set(SCREENING_TASKS)
