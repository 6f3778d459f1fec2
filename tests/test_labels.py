import csv
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retina_lib.data import sheets
from retina_lib.data.inference import infer_tasks
from retina_lib.data.labels import read_labels
from retina_lib.data.sheets import write_csv
from retina_lib.data.tasks import DR_GRADE, SCREENING_TASKS, Task, encode
from retina_lib.errors import InputError

NA = pd.NA
CLEAN = """\
image,patient,split,amd,dr_grade,lens
007.jpg,01,train,1,0,None
008.jpg,01,train,0,,dense
眼é.jpg,2,val,,4,None
"""


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def save_xlsx(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.fixture
def clinic(tmp_path):
    touch(tmp_path / "clinic/images", "007.jpg", "008.jpg", "眼é.jpg")
    return tmp_path / "clinic"


@pytest.fixture
def read(clinic):
    def read(text, name="labels.csv", **options):
        (clinic / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_labels(clinic / name, **options)

    return read


def test_the_clean_file(read, clinic, monkeypatch):
    table = read(CLEAN)
    assert table.to_dict("list") == {
        "image": [str(clinic / "images" / name) for name in ["007.jpg", "008.jpg", "眼é.jpg"]],
        "source": ["clinic"] * 3,
        "patient": ["01", "01", "2"],
        "split": ["train", "train", "val"],
        "amd": [1, 0, None],
        "dr_grade": [0, None, 4],
        "lens": ["None", "dense", "None"],
    }
    assert table["amd"].dtype == "Int64"
    assert encode(table, [Task("amd"), DR_GRADE]).tolist() == [[1, 0], [0, -1], [-1, 4]]
    monkeypatch.chdir(clinic)
    pd.testing.assert_frame_equal(read_labels("."), table)


VARIATIONS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "windows lines": CLEAN.replace("\n", "\r\n"),
    "old mac lines": CLEAN.replace("\n", "\r"),
    "letter case": CLEAN.upper().replace("NONE", "None").replace("DENSE", "dense"),
    "stray spaces": CLEAN.replace(",", " ,\u00a0"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "title": "Clinic, spring; by hand\n\n" + CLEAN,
    "title that names a file": "File,labels.csv\nName,Spring round\n\n" + CLEAN,
    "decimals": CLEAN.replace(",1,0,", ",1.0,0.00,").replace(",2,", ",2.0,"),
    "decimal commas": CLEAN.replace(",", ";").replace(";1;0;", ";1,0;0,0;"),
    "yes and no": CLEAN.replace("train,1", "train,Yes").replace("train,0", "train,no"),
    "plus and minus": CLEAN.replace("train,1", "train,+").replace("train,0", "train,-"),
    "written blanks": CLEAN.replace(",,", ",N/A,"),
    "other headers": CLEAN.replace("image,patient", "File Name,Subject ID").replace("dr_", "DR "),
    "other split names": CLEAN.replace("train", "Training").replace("val", "validation"),
    "a split under any header": CLEAN.replace("split", "Usage"),
    "no extensions": CLEAN.replace(".jpg", ""),
    "lost zeros": CLEAN.replace(".jpg", "").replace("007", "7"),
    "backslashes": CLEAN.replace("\n0", "\nimages\\0"),
    "another computer's paths": CLEAN.replace("\n0", "\nD:\\study\\images\\0"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "an unnamed index": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.split())),
    "a row of totals": CLEAN + "Total,,,1,4,\n",
    "a code fence": f"```csv\n{CLEAN}```\n",
    "exponents": CLEAN.replace(",1,0,", ",1.000e+00,0.000e+00,"),
    "full-width digits": CLEAN.replace(",4,", ",４,").replace(",2,", ",２,"),
    "invisible characters": CLEAN.replace("dense", "dense\u200b"),
    "a repeated header": CLEAN + CLEAN.split()[0],
}


@pytest.mark.parametrize("name", VARIATIONS)
def test_variations_give_the_clean_table(read, name):
    pd.testing.assert_frame_equal(read(VARIATIONS[name]), read(CLEAN))


def test_a_workbook_gives_the_clean_table(read, clinic):
    rows = [
        ["Spring round"],
        [],
        [None, "Image", "Patient", "Split", "AMD", "DR grade", "Lens"],
        [None, 7, "01", "train", True, 0.0, "None"],
        [None, "008", "01", "train", False, "#N/A", "dense"],
        [None, "眼é.jpg", 2, "val", None, 4, "None"],
    ]
    path = save_xlsx(clinic / "labels.XLSX", notes=[["0 is healthy"]], labels=rows)
    pd.testing.assert_frame_equal(read_labels(clinic), read(CLEAN))
    with pytest.raises(InputError, match="several sheets: train, test"):
        read_labels(save_xlsx(path, train=rows, test=rows))


def test_minus_one_needs_a_stated_meaning(read):
    text = "image,amd,refraction\n007,1,-1\n008,-1.0,-2.5\n"
    with pytest.raises(
        InputError, match=r"row 3.*'amd'.*--minus-one unknown\|negative\|pos.*us_one="
    ):
        read(text)
    for meaning, value in {"unknown": NA, "negative": 0, "positive": 1}.items():
        table = read(text, minus_one=meaning)
        assert table["amd"].tolist() == [1, value]
        assert table["refraction"].tolist() == ["-1", "-2.5"]
    with pytest.raises(InputError, match="cannot mean positive"):
        read("image,grade\n007,3\n008,-1\n", minus_one="positive")
    with pytest.raises(InputError, match="Did you mean 'unknown'"):
        read(CLEAN, minus_one="unkown")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no image column"),
        ("007.jpg,1\n008.jpg,0\n", "no image column"),
        ("image,amd\n", "no rows"),
        ("image,amd,AMD\n007,1,0\n", "2 columns named 'amd'"),
        ("image,amd\n007,1\n,0\n", "row 3 names no image"),
        ("image,split\n007,train\n008,trian\n", "row 3: the split 'trian'"),
        ("image,note,amd\n007,dim, blurred,1\n008,,0\n", "row 2.*beyond the last named column"),
        ('image,note,amd\n007,"dim,1\n008,,0\n', "quotation mark"),
        ("image,amd\né,1\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize("name", ["labels.xlsx", "labels.xls"])
def test_a_damaged_workbook_is_refused(read, name):
    with pytest.raises(InputError, match="cannot be read as a table"):
        read(CLEAN, name)


@pytest.mark.parametrize("unit", ["bytes", "rows", "columns", "cells"])
def test_limits(read, monkeypatch, unit):
    monkeypatch.setattr(sheets, f"MAX_{unit.upper()}", 3)
    with pytest.raises(InputError, match=f"limit for a table is 3 {unit}"):
        read(CLEAN)


def test_a_workbook_is_measured_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "MAX_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "labels.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", " " * 20_000)
    with pytest.raises(InputError, match="once unpacked"):
        read_labels(tmp_path)


def test_missing_images_are_kept_and_reported(read, clinic):
    with pytest.warns(UserWarning, match="1 of 2 images.*'009.jpg' in row 3"):
        assert read("image,amd\n007.jpg,1\n009.jpg,0\n")["image"][1] == str(clinic / "009.jpg")


def test_one_name_in_two_splits_is_two_images(read, clinic):
    touch(clinic, "Training Set/1.png", "test/1.png")
    table = read("image,split,amd\n1,test,0\n1,train,1\n")
    assert [Path(image).parent.name for image in table["image"]] == ["test", "Training Set"]
    with pytest.raises(InputError, match="fits both"):
        read("image,amd\n1.png,0\n")


def test_a_frame_of_a_file(read, clinic):
    touch(clinic, "images/exam.dcm")
    assert read("image,amd\nexam.dcm#2,1\n")["image"][0] == str(clinic / "images/exam.dcm#2")


def test_a_folder_with_several_tables(clinic):
    (clinic / "train.csv").write_text("image,amd\n007,1\n")
    (clinic / "test.csv").write_text("image,amd\n008,0\n")
    assert read_labels(clinic)[["split", "amd"]].values.tolist() == [["test", 0], ["train", 1]]
    (clinic / "notes.csv").touch()
    with pytest.raises(InputError, match="several tables"):
        read_labels(clinic)
    (clinic / "labels.csv").write_text(CLEAN, encoding="utf-8")
    assert len(read_labels(clinic)) == 3


@pytest.mark.parametrize(
    ("names", "labels", "splits"),
    [
        (["AMD/a.JPG", "normal/p1/a.png", "AMD/._a.JPG", "AMD/a.txt"], ["AMD", "normal"], [NA] * 2),
        (["x/x/0/a.jpg", "x/x/2/b.jpg", "__MACOSX/x/._a.jpg"], [0, 2], [NA] * 2),
        (["Train/no/a.jpg", "valid/Yes/a.jpg"], [0, 1], ["train", "val"]),
        (["dme/test/a.jpg", "ok/train/a.jpg"], ["dme", "ok"], ["test", "train"]),
        (["test/dme/a.jpg", "test/ok/a.jpg"], ["dme", "ok"], ["test", "test"]),
    ],
)
def test_class_folders(tmp_path, names, labels, splits):
    touch(tmp_path, *names)
    table = read_labels(tmp_path)
    assert (table["label"].tolist(), table["split"].tolist()) == (labels, splits)
    assert set(table["source"]) == {tmp_path.name}


@pytest.mark.parametrize(
    "names",
    [
        ["a.jpg"],
        ["amd/a.jpg", "b.jpg", "normal/c.jpg"],
        ["images/a.jpg", "masks/a.png"],
        ["train/a.jpg", "test/b.jpg"],
        ["train/amd/a.jpg", "extra/amd/b.jpg"],
    ],
)
def test_folders_that_are_not_classes(tmp_path, names):
    touch(tmp_path, *names)
    with pytest.raises(InputError, match="not in a class folder"):
        read_labels(tmp_path)


def test_a_link_to_an_enclosing_folder_is_not_followed(tmp_path):
    touch(tmp_path, "amd/a.jpg", "normal/b.jpg")
    (tmp_path / "amd/again").symlink_to(tmp_path)
    assert len(read_labels(tmp_path)) == 2


def test_formulas_stay_text_and_read_back(clinic):
    classes = ["=1+1", "+a", "-a", "@a", "'=a", "<script>x</script>", 'a,"b"']
    frame = pd.DataFrame({"image": "=a.jpg", "label": classes, "md": -1.5, "va": "-2e3"})
    touch(clinic, "=a.jpg")
    write_csv(frame.assign(**{"@note": Path("=b")}), clinic / "labels.csv")
    with open(clinic / "labels.csv", newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {cell for cell in cells if cell[0] in "=+-@"} == {"-1.5", "-2e3"}
    table = read_labels(clinic)
    assert (table["label"].tolist(), table["image"][0]) == (classes, str(clinic / "=a.jpg"))
    write_csv(table, clinic / "labels.csv")
    pd.testing.assert_frame_equal(read_labels(clinic), table)


@given(st.lists(st.text("=+-@'\",;\t\r\n |1aé", max_size=6).map(str.strip), min_size=1))
def test_any_text_survives_a_round_trip(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    write_csv(pd.DataFrame({"key": "k", "text": cells}), path)
    assert sheets.read_sheet(path, lambda row: "key" in row)["text"].tolist() == cells


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def parts():
        yield pd.DataFrame({"a": [3]})
        raise KeyboardInterrupt

    write_csv([pd.DataFrame({"a": [1]}), pd.DataFrame({"a": [2]})], tmp_path / "out.csv")
    with pytest.raises(KeyboardInterrupt):
        write_csv(parts(), tmp_path / "out.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["a\n1\n2\n"]


@pytest.mark.parametrize(
    ("name", "values", "kind", "classes"),
    [
        ("amd", [0, 1, None], "binary", "0 1"),
        ("drusen", [1, 1, None], "binary", "0 1"),
        ("dr_grade", [2, 4], "ordinal", "0 1 2 3 4"),
        ("stage", [1, 2, 4], "ordinal", "1 2 3 4"),
        ("label", list(range(12)), "multiclass", "0 1 2 3 4 5 6 7 8 9 10 11"),
        ("label", ["glaucoma", "Healthy"], "binary", "Healthy glaucoma"),
        ("label", ["abnormal"] * 9 + ["normal"], "binary", "normal abnormal"),
        ("label", ["dry", "wet"], "multiclass", "dry wet"),
        ("label", ["N"] * 9 + ["D", "G"], "multiclass", "D G N"),
        ("label", ["grade1"] * 9 + ["grade2", "grade3"], "multiclass", "grade1 grade2 grade3"),
        ("normal", ["normal", "abnormal"], "multiclass", "abnormal normal"),
    ],
)
def test_inferred_tasks(name, values, kind, classes):
    assert infer_tasks(pd.DataFrame({name: values})) == (Task(name, kind, tuple(classes.split())),)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("drusen", [1, 2] * 5, "which is positive"),
        ("drusen", [0, 1, 9] * 5, "code for unknown"),
        ("drusen", [0, 1] * 20 + [2], "stray values"),
        ("glaucoma", [0, 1, 2], "stray values"),
        ("dr_grade", [0, 1, 5], "0 to 4"),
        ("drusen", ["0", "1"] * 5 + ["O"], "'O' is not a number"),
        ("drusen", ["0", "1"] * 5 + ["0.5"], "'0.5' is not a number"),
        ("drusen", ["yes", "no"] * 5 + ["yse"], "'yse' is not"),
        ("label", ["normal", "glaucoma"] * 5 + ["glacoma"], "misspelling of 'glaucoma'"),
        ("label", ["amd", "dr", "amd|dr"] * 5, "several findings"),
    ],
)
def test_doubtful_labels_are_refused(name, values, message):
    with pytest.raises(InputError, match=f"{message}.*--tasks {name}:"):
        infer_tasks(pd.DataFrame({name: values}))


def test_a_rare_occlusion_is_not_a_misspelling_of_a_common_one():
    (task,) = infer_tasks(pd.DataFrame({"label": ["BRVO", "normal"] * 9 + ["CRVO", "BRAO"]}))
    assert task.classes == ("BRAO", "BRVO", "CRVO", "normal")


def test_other_columns_are_not_tasks():
    others = {
        "patient_sex": [0, 1] * 4,
        "visit_number": [1, 2] * 4,
        "camera": ["a", "b"] * 4,
        "pressure": [14, 21] * 4,
        "ratio": ["0.3", "0.7"] * 4,
        "seen": ["2020-01-02", "2021-03-04"] * 4,
        "serial": range(8),
        "story": list("abcdefgh"),
        "empty": None,
    }
    assert infer_tasks(pd.DataFrame({"amd": [0, 1] * 4, **others})) == (Task("amd"),)
    assert infer_tasks(pd.DataFrame(others), ["Patient Sex"]) == (Task("patient_sex"),)
    with pytest.raises(InputError, match="No column looks like labels"):
        infer_tasks(pd.DataFrame(others))


def test_stated_tasks():
    table = pd.DataFrame({"grade": [0, 2], "haze": ["Mild", "dense"]})
    assert infer_tasks(table, ["haze:ordinal:none/mild/dense", "grade:ordinal"]) == (
        Task("haze", "ordinal", ("none", "Mild", "dense")),
        Task("grade", "ordinal", ("0", "1", "2")),
    )
    for statement, message in {
        "gade": "Did you mean 'grade'",
        "grade:ordnal": "Did you mean 'ordinal'",
        "haze:ordinal": "LOWEST",
        "haze:binary": "NEGATIVE/POSITIVE",
        "grade:binary:0/1/2": "exactly two",
        "grade:binary:0/1": "holds '2'",
    }.items():
        with pytest.raises(InputError, match=message):
            infer_tasks(table, [statement])


def test_real_label_tables(real_data):
    def names(folder):
        return [task.name for task in infer_tasks(read_labels(real_data / folder))]

    assert set(infer_tasks(read_labels(real_data / "fundus/odir"))) == set(SCREENING_TASKS)
    for folder in ["oct/noor", "oct/kermany", "angiography/ffa_diagnosis", "layouts/oct-c8"]:
        assert names(folder) == ["label"]
    assert names("oct/unam") == ["label", "dr"]
    assert len(names("chest/chestxray14")) == 15


def test_a_cell_merged_down_counts_for_each_row(tmp_path):
    book = openpyxl.Workbook()
    rows = [["image", "amd", "patient"], ["a.png", 1, "p1"], ["b.png", 0], ["c.png", None, "p2"]]
    for row in rows:
        book.active.append(row)
        (tmp_path / row[0]).touch()
    book.active.merge_cells("C2:C3")
    book.save(tmp_path / "labels.xlsx")
    table = read_labels(tmp_path / "labels.xlsx")
    assert table["patient"].tolist() == ["p1", "p1", "p2"]
    assert table["amd"].isna().tolist() == [False, False, True]
