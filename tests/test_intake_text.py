from difflib import SequenceMatcher
from importlib.resources import files
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retina_lib.errors import InputError
from retina_lib.intake.analyzer import analyze, read_fields
from retina_lib.intake.captions import Caption, bind, times_in
from retina_lib.intake.diagnosis import read_diagnosis
from retina_lib.intake.matcher import diagnose
from retina_lib.intake.ocr import Box
from retina_lib.intake.pages import Line, Page
from retina_lib.intake.terminology import load_terminology

TERMS = load_terminology()
PAGE = Box(0, 0, 600, 800)


def line(text, x, y):
    return Line(text, Box(x, y, x + 5 * len(text), y + 10))


def labels(statements):
    """The right and the left eye's label: a condition, "" if unknown, or "?" for review."""
    matches = (diagnose(eye, statements, {"OD", "OS"}, TERMS) for eye in ("OD", "OS"))
    return tuple("?" if match.doubt else match.diagnosis for match in matches)


def visits(*pages):
    return analyze([(Page(i, PAGE, lines), []) for i, lines in enumerate(pages, 1)], TERMS)


@pytest.mark.parametrize(
    ("text", "right", "left"),
    [
        ("BRVO OD, CSC OS", "brvo", "csc"),
        ("BRVO, right eye, CSC, left eye", "brvo", "csc"),
        ("Right BRVO, CSC in the left eye", "brvo", "csc"),
        ("OD no CNV OS BRVO", "", "brvo"),
        ("右眼BRVO 左眼CSC", "brvo", "csc"),
        ("1. PDR OD and OS", "dr", "dr"),
        ("双眼非增殖性糖尿病视网膜病变", "dr", "dr"),
        ("Non-ischemic CRVO, left eye; fellow eye normal", "normal", "crvo"),
        ("OD: macular oedema secondary to branch retinal vein occlusion", "brvo", ""),
        ("OD: cystoid macular edema", "macular_edema", ""),
        ("OD: BRVO, otherwise normal", "brvo", ""),
        ("左眼视网膜分支静脉阻塞伴无灌注区，余未见异常", "", "brvo"),
        ("Normal angiogram.", "normal", "normal"),
        ("OD: no leakage. Findings consistent with CSC.", "csc", ""),
        ("OD: no CNV but CSC", "csc", ""),
        ("OD: AMD, no CNV; OS: no PCV, CNV or CSC", "amd", ""),
        ("OD: no CNV, PCV", "", ""),
        ("No CNV in either eye", "", ""),
        ("OD: CNV not seen. OS: CSC ruled out", "", ""),
        ("OD: CNV: no. OS: PCV (-)", "", ""),
        ("OD: CNV was not observed", "", ""),
        ("OD: rule out CNV. OS: PCV cannot be ruled out", "", ""),
        ("OD: CNV vs. PCV. OS: CSC or VKH", "", ""),
        ("CNV, right eye, suspected", "", ""),
        ("OD: CNV? Left eye: CSC", "", "csc"),
        ("OD: BRVO with suspected CNV", "brvo", ""),
        ("OD: history of CSC", "", ""),
        ("右眼CNV可能性大；左眼不排除PCV", "", ""),
        ("右眼未见CNV、PCV", "", ""),
        ("右眼CNV，性质待定", "?", ""),
        ("OD: AMD, recommend ICGA for PCV in the left eye", "amd", ""),
        ("OD: CSC. OS: not normal", "csc", ""),
        ("OD: CSC. OS: normal filling time", "csc", "?"),
        ("OD: CSC. OS: Purtscher retinopathy", "csc", "?"),
        ("OD: Purtscher retinopathy with macular edema", "?", ""),
        ("OD: CSC. OD: normal", "?", ""),
        ("OD: CNV. No CNV in the right eye", "?", ""),
        ("BRVO", "?", "?"),
        ("", "?", "?"),
    ],
)
def test_a_conclusion_gives_each_eye_its_label(text, right, left):
    assert labels(read_diagnosis(text, TERMS)) == (right, left)


def test_every_condition_is_known_in_both_languages_and_is_never_positive_when_denied():
    import tomllib

    words = tomllib.loads((files("retina_lib") / "assets/terminology.toml").read_text("utf-8"))
    assert len(words["conditions"]) >= 43
    for name, terms in words["conditions"].items():
        assert {term.isascii() for term in terms} == {True, False}
        for term in terms:
            assert labels(read_diagnosis(f"OS: {term}", TERMS)) == ("", name)
            for form in ["OS: no {}", "左眼未见{}", "OS: possible {}", "左眼{}待排"]:
                assert labels(read_diagnosis(form.format(term), TERMS)) == ("", "")


def test_no_long_class_name_looks_like_a_misspelling_of_another():
    for a, b in permutations([name for name in TERMS.conditions if len(name) > 4], 2):
        assert SequenceMatcher(None, a, b).ratio() < 0.75, (a, b)


@given(
    st.lists(
        st.sampled_from(["OD", "左眼", "no", "CNV", ",", ".", "?", "with"]) | st.text("aZ眼 (\n0")
    )
)
def test_no_word_of_a_report_reaches_its_statements(words):
    for eye, condition, _ in read_diagnosis(" ".join(words), TERMS):
        assert eye in ("OD", "OS", "OU", "") and condition in {*TERMS.conditions, "normal", ""}


@given(st.integers(0, 59), st.integers(0, 59))
def test_times_in_every_notation(minutes, seconds):
    forms = ["{}:{:02}", "0:{:02}:{:02}", "{}′{:02}″", "{}'{}\"", "{}分{}秒", "{} min {} sec"]
    for form in forms:
        assert times_in(f"OD FA {form.format(minutes, seconds)} 55°") == {60 * minutes + seconds}


@pytest.mark.parametrize(
    "text", ["2021-03-04 10:42", "04/03/2021 9:15", "10:42:15", "10:42 AM", "30°", "5 ml", "ID 123"]
)
def test_a_time_of_day_or_a_number_is_not_a_time_since_injection(text):
    assert not times_in(text)


@pytest.mark.parametrize(
    ("lines", "number"),
    [
        ([("Exam ID: 555", 0, 0), ("MRN: A0-12345", 0, 20)], "A012345"),
        ([("ID: 777", 0, 0), ("Patient ID: AO12345 Sex: F", 0, 20)], "A012345"),
        ([("门诊号：", 0, 0), ("12345", 60, 0)], "12345"),
        ([("MRN", 0, 0), ("Date", 60, 0), ("12345", 0, 14), ("2020-01-02", 60, 14)], "12345"),
        ([("Hospital No. 123 456 7890", 0, 0)], "1234567890"),
    ],
)
def test_the_record_number_is_found(lines, number):
    assert read_fields([line(*cell) for cell in lines], TERMS)["number"] == [number]


def test_a_patient_with_no_number_goes_by_name_and_birth_and_two_numbers_are_unclear():
    (named,) = visits([line("Name: Ka Lor  DOB: 1950-01-02", 0, 0)])
    (unclear,) = visits([line("MRN 1234", 0, 0), line("MRN 5678", 0, 400)])
    assert (named.identity, unclear.identity) == ("KALOR/19500102", "")


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Clinical diagnosis: CNV OD", "Impression: CSC OS", "Plan: treat PCV OD"], ("", "csc")),
        (["Diagnosis: CNV OD", "Conclusion: CSC OS"], ("", "csc")),
        (["临床诊断 Diagnosis: 右眼CNV"], ("?", "?")),
        (["Impression: OD: there is no sign of", "CNV"], ("", "")),
        (["Impression: OD: there is no sign at all of any active", "CNV"], ("", "")),
        (["Impression:", "OD: no leakage", "CSC"], ("csc", "")),
        (["Impression: OD: CSC", "Dr Coats"], ("csc", "")),
    ],
)
def test_only_the_conclusion_gives_labels(texts, expected):
    (visit,) = visits([line(text, 0, 14 * i) for i, text in enumerate(texts)])
    assert labels(visit.statements) == expected


def test_a_table_with_a_column_for_each_eye():
    cells = [("Diagnosis", 0, 0), ("Right eye", 0, 14), ("Left eye", 300, 14)]
    (visit,) = visits([line(*c) for c in [*cells, ("normal", 0, 28), ("PCV", 300, 28)]])
    assert labels(visit.statements) == ("normal", "pcv")


def test_several_reports_in_one_pdf_stay_apart():
    found = visits(
        [line("MRN 1111", 0, 0), line("Date: 2020-01-02", 0, 20)],
        [line("Impression: CSC OD", 0, 50)],
        [line("MRN 1111", 0, 0), line("Date: 2021-01-02", 0, 20)],
        [line("MRN 2222", 0, 0), line("Impression: PCV OS", 0, 50)],
    )
    assert [(v.identity, labels(v.statements)) for v in found] == [
        ("1111", ("csc", "")),
        ("1111", ("?", "?")),
        ("2222", ("", "pcv")),
    ]


def test_captions_above_and_a_heading_between_rows():
    boxes = [Box(50, 60, 150, 160), Box(50, 200, 150, 300)]
    lines = [line("Right eye", 50, 20), line("0:15", 80, 48), line("Left eye", 50, 165)]
    assert bind(boxes, [*lines, line("0:40", 80, 188)], PAGE, TERMS) == [
        Caption("OD", "", 15),
        Caption("OS", "", 40),
    ]


def test_a_heading_under_a_caption_belongs_to_the_next_row():
    boxes = [Box(50, 60, 150, 160), Box(50, 195, 150, 295)]
    lines = [line("Right eye", 50, 45), line("0:15", 80, 163), line("Left eye", 50, 178)]
    assert bind(boxes, [*lines, line("0:40", 80, 298)], PAGE, TERMS) == [
        Caption("OD", "", 15),
        Caption("OS", "", 40),
    ]


def test_an_edited_terminology_is_used_and_checked(tmp_path):
    path = tmp_path / "own.toml"
    path.write_text('version = 1\n[conditions]\npurtscher = ["purtscher", "远达性"]', "utf-8")
    assert read_diagnosis("左眼远达性", load_terminology(path)) == [("OS", "purtscher", "present")]
    assert load_terminology(path).digest != TERMS.digest
    for text, hint in [
        ("version = 1\n[conditons]", "Did you mean 'conditions'"),
        ('version = 1\n[conditions]\ncnv = "CNV"', "list of terms"),
        ('version = 1\n[conditions]\n"=cmd" = ["x"]', "a-z"),
        ("version = 2", "version = 1"),
        ("[conditions", "not a readable TOML"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=hint):
            load_terminology(path)
