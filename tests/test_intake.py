import os
import shutil
from argparse import ArgumentParser
from io import BytesIO
from pathlib import Path

import cv2
import nbformat
import numpy as np
import pandas as pd
import pypdfium2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from retina_lib.data.inference import infer_tasks
from retina_lib.data.labels import read_labels
from retina_lib.errors import InputError
from retina_lib.intake import engine, pages, processor
from retina_lib.intake.cases import Case, real_frames
from retina_lib.intake.dataset import split_patients
from retina_lib.intake.extractor import extract_frames, frames_in
from retina_lib.intake.matcher import find_disc
from retina_lib.intake.ocr import Box
from retina_lib.intake.pages import Picture, read_pdf
from retina_lib.intake.printing import Plate, Sheet, print_pdf
from retina_lib.intake.ratings import sample
from retina_lib.intake.reports import make_report
from retina_lib.intake.reviewer import Reviewer
from retina_lib.intake.trial import judge, written_leaks
from retina_lib.intake.vault import Vault
from retina_lib.workflows.extract import extract, extract_command

LAYOUTS = ["chinese", "bilingual", "two_eye", "montage", "device", "scanned", "rotated"]


def command(*words):
    parser = ArgumentParser()
    extract_command(lambda name, run, device: parser.set_defaults(run=run) or parser)
    args = parser.parse_args(map(str, words))
    return args.run(args)


def small_report(path, captions, conclusion="CSC, right eye.", header="MRN: 1234567"):
    """One small frame of a right eye for each caption, mirrored where that begins with OS."""
    sheet, case = Sheet(), Case(2, 2)
    sheet.write(40, 40, header, f"Impression: {conclusion}")
    for i, caption in enumerate(captions):
        sheet.show(
            40 + 130 * i,
            120,
            120,
            case.frame("OS" if caption[:2] == "OS" else "OD", "FFA", 40, 128),
        )
        sheet.write(50 + 130 * i, 252, caption)
    path.write_bytes(print_pdf([sheet])[0])
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Seven layouts extracted once. The first and the last are of the same patient."""
    folder = tmp_path_factory.mktemp("intake")
    (folder / "pdfs").mkdir()
    reports = [make_report(name, 40 + i, 40 + i % 6) for i, name in enumerate(LAYOUTS)]
    for report in reports:
        (folder / "pdfs" / report.file_name).write_bytes(report.pdf)
    extract([folder / "pdfs"], folder / "out", workers=0)
    records = {Path(r["source"]).name: r for r in Vault(folder / "out").records()}
    return folder, {report.layout: (report, records[report.file_name]) for report in reports}


@pytest.fixture
def copy(run, tmp_path, monkeypatch):
    """That run's folders to change, with an engine that fails if it is called."""
    shutil.copytree(run[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(engine, "process", lambda *_: pytest.fail("a PDF was read again"))
    return tmp_path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_frames_are_found_cleaned_and_labelled(run, layout):
    counts = judge(*run[1][layout], Vault(run[0] / "out"))
    assert counts["survivors"] == counts["strays"] == 0 < counts["identifiers"]
    assert counts["recovered"] == counts["frames"] and counts["kept"] > 0.98 * counts["retina"]
    assert counts["right"] == counts["accepted"] >= counts["frames"] / 2


def test_the_dataset_holds_no_identifier_and_is_ready_to_train_on(run):
    folder, reports = run
    identifiers = [text for report, _ in reports.values() for text in report.identifiers]
    assert written_leaks(folder / "out", [*identifiers, str(folder)]) == 0
    assert {path.name for path in (folder / "out").iterdir()} == {
        "images",
        "labels.csv",
        "findings.csv",
        "pages.csv",
        "intake.json",
    }
    table = read_labels(folder / "out")
    assert sorted(table["image"]) == sorted(map(str, (folder / "out/images").iterdir()))
    assert [task.name for task in infer_tasks(table)] == ["diagnosis"]
    assert table["patient"].nunique() == 6 and set(table["split"]) == {"train", "val", "test"}
    assert (table.groupby("patient")["split"].nunique() == 1).all()
    assert (table.groupby("exam")[["eye", "modality", "diagnosis"]].nunique() <= 1).all(axis=None)
    assert len(pd.read_csv(folder / "out/pages.csv")) == 8
    nbformat.validate(nbformat.read(folder / "out.private/review.ipynb", 4))
    if os.name == "posix":
        assert (folder / "out.private").stat().st_mode & 0o077 == 0
        assert (folder / "out.private/key").stat().st_mode & 0o077 == 0


def test_a_rerun_reads_nothing_and_changes_nothing(copy):
    before = {path: path.read_bytes() for path in (copy / "out").rglob("*.*")}
    shutil.copy(next((copy / "pdfs").iterdir()), copy / "pdfs/a copy.PDF")
    next((copy / "out/images").iterdir()).unlink()
    extract([copy / "pdfs"], copy / "out", workers=0)
    assert before == {path: path.read_bytes() for path in (copy / "out").rglob("*.*")}


def test_bad_files_are_listed_by_cause_and_never_by_name(tmp_path, monkeypatch, capfd):
    good = small_report(tmp_path / "good.pdf", ["OD 0:30"]).read_bytes()
    (tmp_path / "Kalor cut.pdf").write_bytes(good[:300])
    (tmp_path / "Kalor empty.pdf").touch()
    (tmp_path / "Kalor locked.pdf").write_bytes(print_pdf([Sheet()], password="x")[0])
    (tmp_path / "Kalor long.pdf").write_bytes(print_pdf([Sheet()] * 201)[0])
    (tmp_path / "Kalor huge.pdf").write_bytes(good.replace(b"/Width 128", b"/Width 9999999"))
    (tmp_path / "Kalor big.pdf").write_bytes(b" " * (2**20 + 1))
    (tmp_path / "Kalor gone.pdf").symlink_to(tmp_path / "nowhere")
    (tmp_path / "Kalor blank.pdf").write_bytes(print_pdf([Sheet()])[0])
    monkeypatch.setattr(engine, "MAX_BYTES", 2**20)
    assert command(tmp_path, "--out", tmp_path / "out", "--workers", 0) == 0
    causes = pd.read_csv(tmp_path / "out/pages.csv")["status"].str.split(":").str[0]
    assert causes.value_counts().to_dict() == {
        "oversized": 3,
        "broken": 2,
        "encrypted": 1,
        "unreadable": 1,
        "no frames": 1,
        "read": 1,
    }
    assert "encrypted" in (log := "".join(capfd.readouterr())) and "Kalor" not in log
    assert not written_leaks(tmp_path / "out", ["Kalor"])
    assert (tmp_path / "out.private/sources.csv").read_text().count("Kalor") == 8
    assert command(tmp_path / "Kalor cut.pdf", "--out", tmp_path / "none", "--workers", 0) == 1


def test_an_unexpected_error_does_not_quote_the_report(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "analyze", lambda *_: float("Kalor"))
    account = extract(small_report(tmp_path / "a.pdf", ["OD"]), tmp_path / "out", workers=0)
    assert account["status"].tolist() == ["failed: ValueError"]


def test_workers_outlive_a_crash(tmp_path, monkeypatch):
    def crash_on_one(path, *rest):
        from retina_lib.intake.engine import process

        return os._exit(1) if path.stem == "0" else process(path, *rest)

    for count in range(3):
        (tmp_path / f"{count}.pdf").write_bytes(print_pdf([Sheet()], title=str(count))[0])
    monkeypatch.setattr(engine, "process", crash_on_one)
    account = extract(tmp_path, tmp_path / "out", workers=2)
    assert sorted(account["status"]) == ["failed: the reader crashed", "no frames", "no frames"]


def test_unsafe_folders_and_keys_are_refused(copy):
    pdfs, out = copy / "pdfs", copy / "out"
    (copy / "short").write_text("secret")
    (copy / "other").write_text("x" * 40)
    for arguments, hint in [
        ({"private": out / "inside"}, "inside the other"),
        ({"key": out / "key"}, "outside the dataset"),
        ({"key": copy / "short"}, "too short"),
        ({"key": copy / "other"}, "not the key"),
        ({"key": copy / "absent"}, "no key"),
        ({"private": copy / "new"}, "not this dataset's"),
        ({"out": pdfs}, "outside the dataset"),
        ({"out": out / "images"}, "holds other files"),
        ({"paths": [pdfs, copy / "Kalor.pdf"]}, "Path 2 of the 2"),
        ({"paths": [out]}, "no PDF"),
    ]:
        with pytest.raises(InputError, match=hint) as error:
            extract(**{"paths": [pdfs], "out": out} | arguments)
        assert "Kalor" not in str(error.value)


def test_the_fellow_eye_is_unknown_unless_asked(tmp_path):
    pdf = small_report(tmp_path / "a.pdf", ["OD FA 0:30", "OS FA 0:45", "OD IR"])
    for choice, expected in [(None, ["csc", ""]), ("normal", ["csc", "normal"]), ("drop", ["csc"])]:
        extract(pdf, tmp_path / "out", fellow_eye=choice, workers=0)
        assert read_labels(tmp_path / "out")["diagnosis"].fillna("").tolist() == expected
        assert len(list((tmp_path / "out/images").iterdir())) == len(expected)


@pytest.mark.parametrize(
    ("arguments", "doubt"),
    [
        ((["Left eye 0:30"], "CSC OS"), "the caption and the optic disc disagree"),
        ((["OD 0:30"], "CSC OS"), "the diagnosis is of the other eye"),
        ((["OD 0:30"], "CSC OD", ""), "the patient is unknown"),
    ],
)
def test_conflicts_go_to_review_and_stay_out_of_the_dataset(tmp_path, arguments, doubt):
    extract(small_report(tmp_path / "a.pdf", *arguments), tmp_path / "out", workers=0)
    assert pd.read_csv(tmp_path / "out.private/frames.csv")["doubt"].tolist() == [doubt]
    assert not list((tmp_path / "out").rglob("*.png"))


def test_a_frame_covered_in_text_is_withheld(tmp_path):
    sheet, plate = Sheet(), Case(1, 1).frame("OD", "FFA", 40, 256)
    for y in range(50, 230, 26):
        plate.write(30, y, "Kalor Mivenro 1234567", 17)
    sheet.show(40, 40, 200, plate)
    sheet.write(40, 252, "OD 0:30", "MRN 1234567", "Impression: CSC OD")
    (tmp_path / "a.pdf").write_bytes(print_pdf([sheet])[0])
    assert extract(tmp_path, tmp_path / "out", workers=0)["withheld"].tolist() == [1]
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.parametrize("colour", [255, 0, (255, 0, 0)])
def test_text_across_the_middle_of_the_retina_is_erased(colour):
    plate = Case(2, 2).frame("OD", "FFA", 40, 320)
    plate.write(60, 130, "王丁 Kalor 1234567", 14, colour, secret=True)
    (frame,) = frames_in(Picture(plate.pixels, Box(0, 0, 200, 200)))
    cleaned = processor.clean([frame])[frame]
    assert not cleaned[plate.secret[frame.area] > 0].any()


def test_a_name_missed_on_one_frame_is_erased_where_the_others_had_it(monkeypatch):
    plates = [Case(2, 2).frame("OD", "FFA", time, 320) for time in (40, 90, 200)]
    for plate in plates:
        plate.write(60, 130, "王丁 Kalor 1234567", 14, secret=True)
    frames = [frames_in(Picture(plate.pixels, Box(0, 0, 200, 200)))[0] for plate in plates]
    search, blind = processor._textless, frames[0]
    monkeypatch.setattr(processor, "_textless", lambda f: f.field if f is blind else search(f))
    name = plates[0].secret[blind.area] > 0
    assert processor.clean([blind])[blind][name].any()
    assert not processor.clean(frames)[blind][name].any()


def test_a_last_letter_beyond_the_detectors_outline_is_erased_too():
    plate = Plate(300, 300, 60)
    plate.write(20, 150, "Kalor 1234567", 18, secret=True)
    ys, xs = np.nonzero(plate.secret)
    x0, x1, y0, y1 = xs.min() + 14, xs.max() - 18, ys.min() - 3, ys.max() + 3
    corners = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
    covered, _ = processor._line(plate.pixels[..., 0], corners)
    assert covered[ys, xs].all() and not covered[:, xs.max() + 15 :].any()


def test_raters_are_independent_and_corrections_survive_a_rerun(copy):
    def rate(name, role="rater", **answers):
        form = Reviewer(copy / "out")
        form.rater.value, form.role.value = name, role
        form.start()
        form.go(form.queue.index(frame))
        shown = form.answers["diagnosis"].value, form.about.value
        for key, value in answers.items():
            form.answers[key].value = value
        form.save()
        return form, shown

    def published():
        extract([copy / "pdfs"], copy / "out", workers=0)
        table = read_labels(copy / "out")
        return table["diagnosis"][table["image"].str.contains(frame)].tolist()

    rows = Reviewer(copy / "out").rows
    frame = next(f for f in sample(list(rows.values()), 0.05) if not rows[f]["doubt"])
    _, first = rate("<b>one", diagnosis="rop")
    form, second = rate("two", diagnosis="eales")
    assert first == second and published() == []
    form.show_agreement()
    assert "&lt;b&gt;one and two" in form.message.value
    form, (_, about) = rate("three", "adjudicator", diagnosis="eales")
    assert form.queue == [frame] and "&lt;b&gt;one" in about and published() == ["eales"]
    form.go(0)
    form.show_report()
    assert Image.open(BytesIO(form.page.value)).format == "JPEG"
    rate("three", "adjudicator", clean=False)
    assert not (copy / "out/images" / f"{frame}.png").exists() and published() == []


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["accepted", "review"]))))
def test_the_sample_has_every_doubt_and_every_stratum(kinds):
    rows = [
        {"frame": str(i), "diagnosis": d, "modality": "", "status": s}
        for i, (d, s) in enumerate(kinds)
    ]
    drawn = [kinds[int(frame)] for frame in sample(rows, 0.01)]
    assert set(drawn) == set(kinds)
    assert sum(s == "review" for _, s in drawn) == sum(s == "review" for _, s in kinds)


def test_a_fifth_of_patients_are_for_testing_even_with_many_rare_classes():
    diagnoses = np.random.default_rng(0).zipf(1.5, 300).clip(max=60).astype(str)
    table = pd.DataFrame(
        {"patient": np.arange(300).astype(str), "diagnosis": diagnoses, "modality": "FFA"}
    )
    shares = pd.Series(split_patients(table, {})).value_counts(normalize=True)
    assert abs(shares["test"] - 0.2) < 0.02 and abs(shares["val"] - 0.12) < 0.02


def test_patients_with_no_diagnosis_are_not_spent_on_validation_or_testing():
    table = pd.DataFrame({"patient": list("abcdefghij"), "diagnosis": [""] * 5 + ["dr"] * 5})
    splits = split_patients(table.assign(modality="FFA"), {})
    assert {splits[p] for p in "abcde"} == {"train"}
    assert {splits[p] for p in "fghij"} == {"train", "val", "test"}


def test_the_shares_hold_when_reports_come_a_few_at_a_time():
    known = {}
    for count in range(8, 161, 8):
        table = pd.DataFrame({"patient": np.arange(count).astype(str), "diagnosis": "dr"})
        splits = split_patients(table.assign(modality="FFA"), known)
        assert splits.items() >= known.items()
        known = splits
    assert abs(list(known.values()).count("test") - 32) <= 2


def test_square_tiles_that_touch_are_cut_apart():
    case, plate = Case(3, 3), Plate(160, 480)
    for row in range(3):
        plate.paste(case.frame("OD", "FFA", 40, 160, "square"), 0, 160 * row, 160, 160)
    tops = [frame.area[0].start for frame in frames_in(Picture(plate.pixels, Box(0, 0, 99, 297)))]
    assert tops == pytest.approx([0, 160, 320], abs=2)


def drawn(draw):
    canvas = Canvas(None, (300, 300))
    canvas.drawString(10, 280, "a text layer")
    draw(canvas)
    (page,) = read_pdf(canvas.getpdfdata())
    (picture,) = page.pictures
    return picture.pixels


def test_masks_forms_strips_and_bars_appear_as_on_the_page():
    pixels = np.random.default_rng(0).integers(0, 255, (60, 90, 3), np.uint8)

    def put(canvas, part, y=20, height=120):
        canvas.drawImage(ImageReader(Image.fromarray(part)), 30, y, 170, height, mask="auto")

    def in_a_turned_form(canvas):
        canvas.beginForm("form")
        put(canvas, pixels)
        canvas.endForm()
        canvas.transform(0, 0.7, -0.7, 0, 200, 10)
        canvas.doForm("form")

    alpha = np.dstack([pixels, np.full((60, 90), 255 * (np.arange(90) < 45), np.uint8)])
    masked = drawn(lambda canvas: put(canvas, alpha))
    assert (masked[:, :45] == pixels[:, :45]).all() and (masked[:, 45:] == 255).all()
    assert (drawn(in_a_turned_form) == np.rot90(pixels)).all()
    barred = drawn(lambda canvas: (put(canvas, pixels), canvas.rect(0, 100, 300, 50, 0, 1)))
    assert not barred[:19].any() and (barred[21:] == pixels[21:]).all()
    smooth = cv2.GaussianBlur(pixels, (0, 0), 3)
    strips = drawn(
        lambda c: [put(c, smooth[20 * i : 20 * i + 20], 100 - 40 * i, 40) for i in range(3)]
    )
    assert abs(strips - smooth.astype(int)).mean() < 1


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_a_cropped_and_rotated_page_gives_the_same_pixels(rotation):
    sheet, plate = Sheet(), Plate(64, 48, 9)
    plate.write(4, 30, "F", 30)
    sheet.show(100, 100, 90, plate, "flate")
    document = pypdfium2.PdfDocument(print_pdf([sheet])[0])
    document[0].set_cropbox(20, 30, 500, 800)
    document[0].set_rotation(rotation)
    document.save(file := BytesIO())
    (page,) = read_pdf(file.getvalue())
    assert (page.pictures[0].pixels == np.rot90(plate.pixels, -rotation // 90)).all()


def test_logos_signatures_and_colour_photographs_are_not_frames():
    from retina_lib.data.drawing import fundus

    (page,) = read_pdf(make_report("grid", 0).pdf)
    assert (len(page.pictures), len(extract_frames(page))) == (11, 9)
    assert not frames_in(Picture(fundus(0).image, Box(0, 0, 200, 200)))


def test_real_pdfs_read_as_they_are_shown_and_hold_no_frames(real_data):
    sizes = {
        "cmyk-image": [(1008, 756)],
        "google-doc-document": [(128, 128)],
        "grayscale-image": [(450, 324)],
        "imagemagick-images": [(16, 16)] * 6,
        "inline-image": [(16, 16)],
        "minimal-document": [],
        "pdflatex-image": [(200, 300)],
    }
    for name, expected in sizes.items():
        content = (real_data / "formats/pdf" / f"{name}.pdf").read_bytes()
        found = [(p, page.number) for page in read_pdf(content) for p in page.pictures]
        assert [picture.pixels.shape[:2] for picture, _ in found] == expected
        for picture, number in found:
            source = pypdfium2.PdfDocument(content)[number - 1]
            (image,) = source.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])
            alone = image.get_bitmap(render=True).to_pil().convert("RGBA")
            alone = Image.alpha_composite(Image.new("RGBA", alone.size, "white"), alone)
            shown = alone.convert("RGB").resize(picture.pixels.shape[1::-1], Image.Resampling.BOX)
            assert abs(picture.pixels - np.asarray(shown, int)).mean() < 4, name
            assert not frames_in(picture)
    (page,) = read_pdf((real_data / "formats/pdf/pdflatex-image.pdf").read_bytes())
    assert "Your Chapter" in " ".join(line.text for line in page.lines)


def test_the_disc_gives_the_side_of_real_frames(real_data):
    frames = [frame for frame, sided in real_frames(real_data) if sided]
    right, left = ([find_disc(f[:, ::step].copy()).eye for f in frames] for step in (1, -1))
    assert "OS" not in right and "OD" not in left and right.count("OD") > 0.9 * len(frames)


def test_a_page_of_too_many_objects_is_refused(monkeypatch):
    monkeypatch.setattr(pages, "MAX_OBJECTS", 3)
    with pytest.raises(InputError, match="oversized"):
        list(read_pdf(print_pdf([Sheet(rules=[(0, 0, 9, 9)] * 4)])[0]))


def test_the_experiment_runs_at_smoke_and_renders_its_record_without_ocr(tmp_path, monkeypatch):
    from retina_lib.workflows.reproduce import reproduce

    assert dict(reproduce(["beyond/intake"], False, out=str(tmp_path)))["beyond/intake"].exists()
    table = pd.read_csv(tmp_path / "smoke/beyond/intake.csv").set_index(["dataset", "metric"])
    assert set(table["status"]) == {"synthetic"}
    assert table["mean"]["all"][["reports", "identifiers surviving"]].tolist() == [3, 0]
    monkeypatch.setattr(engine, "process", None)
    dict(reproduce(["beyond/intake"], False, profile="small", out=str(tmp_path), only=[]))
    name = "small/beyond/intake.csv"
    committed = pd.read_csv(Path(__file__).parent.parent / "results" / name)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / name), committed)
