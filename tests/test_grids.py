"""What the experiments ask for: the papers' settings, their data, shared runs and missing rows."""

import hashlib
import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom.data import get_testdata_file
from sklearn.metrics import balanced_accuracy_score
from test_catalog import HRDC, MINIATURES, ODIR_HEAD, build, pictures

from retina_lib.data import retinamnist
from retina_lib.data.benchmark import PHANTOMS, load_benchmark, three_classes
from retina_lib.data.catalog import CATALOG, CHEST_TASKS
from retina_lib.data.chest import three_sites
from retina_lib.data.dataset import Dataset
from retina_lib.data.modalities import TD_LABELS, angiograms
from retina_lib.data.tasks import SCREENING_TASKS, UNKNOWN
from retina_lib.errors import InputError, Unavailable
from retina_lib.evaluation.cost import Design, count
from retina_lib.evaluation.tables import published
from retina_lib.training.profiles import profile_options
from retina_lib.training.sampler import epoch_steps
from retina_lib.training.store import Run, RunStore
from retina_lib.training.trainer import fit, predict_dataset
from retina_lib.workflows.material import chest_data, dataset_counts, oct_data
from retina_lib.workflows.reproduce import experiments, reproduce
from retina_lib.workflows.rows import method_rows
from retina_lib.workflows.study import Study
from retina_lib.workflows.transfer import rescored

pytestmark = pytest.mark.filterwarnings("ignore:.*is not as published")
INCOMPLETE = "[study]\nallow_incomplete = True\n"
CHEXPERT = (
    "Path,No Finding,Cardiomegaly,Edema,Consolidation,Pneumonia,Atelectasis,Pneumothorax,"
    "Pleural Effusion\n"
)
SUMMARY = (
    "filename,progression_forecasting_use,progression.td_pointwise,"
    "progression.td_pointwise_no_p_cut\n"
)


def downloads():
    """The files of a few images of every dataset of both papers. None is a picture."""
    files = {
        f"{name}/{path}": content if isinstance(content, str | Path) else None
        for name in MINIATURES.keys() & CATALOG.keys() - {"eyepacs", "hrf"}
        for path, content in MINIATURES[name].items()
    }
    files["odir/On-site Test Set/Annotation/on-site test annotation (English).xlsx"] = (
        ODIR_HEAD + "5,5_left.jpg,5_right.jpg,cataract,normal fundus,1"
    )
    files |= pictures("odir/On-site Test Set/Images", ["5_left", "5_right"], ".jpg")
    names = [f"{i}.png" for i in range(5)]  # the two sets that we split need enough for each part
    files |= pictures("kaggle_cat/dataset/2_cataract", names)
    files |= pictures(f"kaggle_hr/{HRDC}/1-Images/1-Training Set", names)
    labels = next(
        path for path in files if path.endswith("Retinopathy Classification Training Labels.csv")
    )
    files[labels] += "".join(f"{name},1\n" for name in names)
    files["oct_c8/val/CSR/csr_val_1001.jpg"] = None
    for i, (split, table) in enumerate(
        [("train", "train"), ("valid", "valid"), ("test", "test_labels")]
    ):
        paths = [f"CheXpert/{split}/patient{i}{j}/study1/view1_frontal.jpg" for j in (0, 1)]
        files[f"CheXpert/{table}.csv"] = (
            f"{CHEXPERT}{paths[0]},1,0,0,0,0,0,0,0\n{paths[1]},0,1,1,1,1,1,1,1"
        )
        files |= dict.fromkeys(paths)
    files["nih/Data_Entry_2017.csv"] = (
        "Image Index,Finding Labels,Patient ID\na.png,Edema,1\nb.png,No Finding,2"
    )
    files |= {"nih/train_val_list.txt": "a.png", "nih/test_list.txt": "b.png"}
    files |= pictures("nih/images", "ab", ".png")
    uses = ["training"] * 8 + ["test"] * 4
    lines = [f"data_{i},{use},{int(i % 4 == 0)},{i % 2}" for i, use in enumerate(uses)]
    files["gdp/data_summary.csv"] = SUMMARY + "\n".join(lines)
    files |= pictures("gdp/RNFLT", [f"data_{i}" for i in range(12)], ".npz")
    return files | {
        f"angiography/ffa_diagnosis/{c}/{i}.png": None for c in ("brvo", "normal") for i in range(4)
    }


def write(root, files):
    build(root, files)
    rng = np.random.default_rng(0)
    for path in sorted(root / name for name, content in files.items() if content is None):
        if path.suffix == ".npz":
            np.savez(path, rnflt=rng.uniform(0, 300, (9, 9)))
        elif path.suffix == ".dcm":
            path.write_bytes(Path(get_testdata_file("CT_small.dcm", download=False)).read_bytes())
        else:
            Image.fromarray(rng.integers(30, 256, (16, 16, 3), np.uint8)).save(path)
    return root


@pytest.fixture(scope="module")
def miniatures(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("data"), downloads())
    arrays = {"images": np.zeros((2, 28, 28, 3), np.uint8), "labels": [[0], [4]]}
    file = root / "retinamnist.npz"
    np.savez(file, **{f"{s}_{k}": v for s in ("train", "val", "test") for k, v in arrays.items()})
    (root / "own.ini").write_text(INCOMPLETE)
    with patch.object(retinamnist, "MD5", hashlib.md5(file.read_bytes()).hexdigest()):
        yield root


@pytest.fixture(scope="module")
def grids(miniatures):
    """By experiment and row, what each notebook asks the study to train under `paper`."""
    asked = []

    def note(_, grid):
        asked.append(
            {
                n: r if isinstance(r, list) else [r]
                for n, r in grid.items()
                if not isinstance(r, str)
            }
        )
        raise Unavailable("noted")

    names = [
        n
        for n, path in experiments(["psscreen", "clear"]).items()
        if "study.run(" in path.read_text()
    ]
    with (
        patch.object(Study, "run", note),
        patch.object(Study, "benchmark", cache(Study.benchmark)),
        patch.dict(os.environ, RETINA_SETTINGS=str(miniatures / "own.ini")),
    ):
        outcomes = dict(
            reproduce(
                names, False, profile="paper", data=str(miniatures), out=str(miniatures / "out")
            )
        )
    assert set(map(str, outcomes.values())) == {"noted"}
    return dict(zip(outcomes, asked, strict=True))


def networks(grid):
    return [
        part
        for row in grid.values()
        for part in row
        if part[0].method not in ("constant", "zero-shot")
    ]


@pytest.mark.parametrize(
    ("name", "size", "batch", "rate", "decay"),
    [
        *((f"table{n:02}", 512, 16, 1e-5, 5e-4) for n in (2, 3, 4, 5, 7, 8, 9, 10, 12)),
        *((f"figure{n:02}", 512, 16, 1e-5, 5e-4) for n in (3, 4, 5)),
        ("table06", 518, 16, 1e-3, 1e-5),
        ("table11", 518, 16, 1e-3, 1e-5),
        ("table14", 224, 64, 1e-5, 5e-4),
    ],
)
def test_psscreen_grids_hold_the_papers_settings(grids, name, size, batch, rate, decay):
    grid = grids[f"psscreen/{name}"]
    found = {
        (c.image_size, c.batch_size, c.learning_rate, c.weight_decay, c.schedule)
        for c, _ in networks(grid)
    }
    assert found == {(size, batch, rate, decay, "step")}
    config, data = networks(grid)[-1]
    sources = data.split("train").table["source"].to_numpy()
    assert config.steps == 20 * epoch_steps(sources, batch, balanced=True)
    if name != "table10":
        backbone = "vit_base_patch14_dinov2" if size == 518 else None  # None is ResNet-101
        assert {c.options.get("backbone") for c, _ in networks(grid)} == {backbone}
    if name.startswith("table"):
        printed = {key[0] for key in published(f"psscreen_v2_{name}")}
        assert printed <= {row.removesuffix(" (approximation)") for row in grid}


@pytest.mark.parametrize(
    ("name", "epochs", "batch", "rows"),
    [
        ("table02", 150, 128, 22),
        ("table03", 30, 32, 28),
        ("table04", 20, 32, 9),
        ("table05", 100, 96, 13),
        ("figure05", 100, 96, 75),
    ],
)
def test_clear_grids_hold_the_papers_settings(grids, name, epochs, batch, rows):
    configs = [
        config for config, _ in networks(grids[f"clear/{name}"])
    ]  # an epoch is one step here
    assert {(c.steps, c.batch_size, c.learning_rate, c.optimiser) for c in configs} == {
        (epochs, batch, 1e-3, "adam")
    }
    assert len(configs) == rows and {c.image_size for c in configs} <= {28, 224}


def test_equal_rows_are_one_run(grids):
    def key(name, row):
        return Run(*grids[name][row][0], 0).key

    v2 = {
        "table07": "lambda1=0.6 lambda2=0.05 lambda3=1.0",
        "table08": "T + S1 + S2",
        "table10": "ResNet-101 + PSScreen V2",
        "table12": "LF-Uncert",
        "figure03": "PSScreen V2",
        "figure04": "r = 0.2",
        "figure05": "p = 0.2",
    }
    assert {key(f"psscreen/{name}", row) for name, row in v2.items()} == {
        key("psscreen/table02", "PSScreen V2")
    }
    assert key("psscreen/table11", "SoMA + MultiHeads") == key("psscreen/table06", "MultiHeads")
    for size, width in [("T", 96), ("B", 128)]:
        same = [
            f"CLEAR-{size}, {row}" for row in (f"width {width}, ratio 4", "λ = 0.005", "adaptive")
        ]
        assert {key("clear/figure05", row) for row in same} == {
            key("clear/table05", f"CLEAR-{size}")
        }
    for name in ("table07", "table10", "table11", "table12", "figure04", "figure05"):
        rows = grids[f"psscreen/{name}"]
        assert len({key(f"psscreen/{name}", row) for row in rows}) == len(rows)


def test_training_starts_on_every_miniature_dataset(grids):
    pairs = {data.fingerprint: (c, data) for grid in grids.values() for c, data in networks(grid)}
    assert len(pairs) == 15
    for config, data in pairs.values():
        tiny = {"backbone": "test_resnet", "pretrained": False}
        config = replace(
            config, method="multiheads", options=tiny, steps=1, image_size=32, batch_size=6
        )
        assert np.isfinite(fit(config, data, device="cpu", label=None)[1].curves[0]["model"])


def test_the_papers_figures_stand_beside_its_own_datasets(miniatures, tmp_path, monkeypatch):
    tiny = "".join(f'[{paper}.paper]\nlike = "smoke"\n' for paper in ("psscreen", "clear"))
    (tmp_path / "own.ini").write_text(INCOMPLETE + tiny)
    monkeypatch.setenv("RETINA_SETTINGS", str(tmp_path / "own.ini"))
    monkeypatch.setattr("retina_lib.evaluation.exhibit.png", lambda figure: b"")  # to save time

    def table(name, row):
        ((_, page),) = reproduce(
            [name],
            False,
            profile="paper",
            data=str(miniatures),
            out=str(tmp_path),
            seeds=0,
            only=row,
            device="cpu",
        )
        assert "Incomplete downloads were allowed" in page.read_text()
        return pd.read_csv(page.with_suffix(".csv")).query("status == 'measured'")

    chest = table("psscreen/table14", "MultiHeads").set_index(["dataset", "task"])["published"]
    assert chest[
        [("CheXpert", "all"), ("ChestX-ray14", "edema"), ("SIIM-ACR", "pneumothorax")]
    ].tolist() == [49.4, 37.8, 70.9]
    assert table("psscreen/figure03", "MultiHeads")["dataset"].tolist() == ["ODIR200x3"]
    assert table("clear/table03", "CLEAR-T")["published"].tolist() == [0.91, 0.85] * 2
    assert table("clear/table04", "CLEAR-T")["published"].tolist() == [0.9254, 0.9918]
    assert table("clear/table02", "ResNet18 (32)")["published"].isna().all()
    counts = table("psscreen/table01", None).set_index(["method", "task"])
    assert counts.loc[("Meta: REFUGE2", "train"), ["mean", "published"]].tolist() == [4, 1200]


# What is missing


def test_a_row_that_cannot_be_built_does_not_stop_the_others(tmp_path):
    study = Study(out=str(tmp_path), device="cpu")
    data = study.grading_data()
    base = replace(study.config("clear", "classifier", data), options={})
    grid = {
        "no weights": (base.with_options(pretrained=True), data),
        "plug-in": (base.with_options(backbone="medvit_small"), data),
        "fine": (base.with_options(backbone="test_resnet"), data),
    }
    with patch.dict("sys.modules", MedViT=None):
        statuses = [result.status for result in study.run(grid).values()]
        with pytest.raises(Unavailable, match=r"None of these rows.*Clone https"):
            study.run({"plug-in": grid["plug-in"]})
    assert statuses[0].startswith("not run: medmamba_tiny has no pretrained weights")
    assert "Clone https://github.com" in statuses[1] and statuses[2] == "synthetic"
    assert [result.status for result in replace(study, only=[]).run(grid).values()] == statuses

    def installed(*_, **kwargs):
        return timm.create_model("test_resnet", **kwargs)

    with patch("retina_lib.models.backbones.create_plugin", installed):
        assert study.run(grid)["plug-in"].status == "synthetic"
    assert len(list((study.folder / "runs").glob("*.txt"))) == 1


def test_one_missing_dataset_leaves_the_other_counts(tmp_path):
    build(
        tmp_path,
        pictures(
            "hpmi", [f"PM_IMG{i}" for i in range(3238)] + [f"HM_IMG{i}" for i in range(773)], ".jpg"
        ),
    )
    counts, _ = dataset_counts(Study("paper", str(tmp_path)))
    found = counts.query("status == 'measured' and mean > 0")
    assert found[["method", "mean", "published"]].values.tolist() == [["Unseen: HPMI", 4011, 4011]]
    others = counts.query("method != 'Unseen: HPMI'")["status"]
    assert others.str.contains("^not run: .*https://.*below the data folder").all()


@pytest.mark.parametrize(
    "name",
    ["psscreen/table01", "psscreen/table14", "clear/table02", "clear/table03", "clear/table04"],
)
@pytest.mark.parametrize("profile", ["small", "paper"])
def test_missing_data_says_where_to_get_it(name, profile, tmp_path):
    ((_, reason),) = reproduce(
        [name], False, profile=profile, data=str(tmp_path), out=str(tmp_path)
    )
    assert (
        isinstance(reason, Unavailable)
        and "https://" in str(reason)
        and not list(tmp_path.iterdir())
    )


# The data


def test_any_label_table_of_angiograms(tmp_path, monkeypatch):
    rows = [
        f"{i}.png,{'ab'[i // 20]},{i % 10},{['amd', 'brvo', 'csc'][i % 10 % 3]},{i % 2}"
        for i in range(40)
    ]
    files = {"labels.csv": "\n".join(["image,source,patient,diagnosis,leak", *rows])}
    write(tmp_path, files | pictures(".", range(40), ".png"))
    with pytest.raises(InputError, match="several tasks: diagnosis, leak"):
        angiograms(tmp_path, 16)
    (tmp_path / "own.ini").write_text('[study]\nangiography_task = "diagnosis"')
    monkeypatch.setenv("RETINA_SETTINGS", str(tmp_path / "own.ini"))
    data = angiograms(tmp_path, 16)
    assert data.tasks[0].classes == ("amd", "brvo", "csc") and data.name == "angiograms of a, b"
    assert data.table.groupby("patient")["split"].nunique().tolist() == [1] * 20


@given(st.lists(st.integers(0, 11), min_size=1, max_size=30))
def test_a_site_keeps_whole_patients_and_a_third_of_the_findings(patients):
    table = pd.DataFrame(
        {"source": "s", "patient": list(map(str, patients))}
        | {task.name: 1 for task in CHEST_TASKS}
    )
    table["split"] = [["train", "train", "val", "test"][p % 4] for p in patients]
    data = three_sites(
        Dataset("x", table, CHEST_TASKS, np.zeros((len(table), 1, 1, 3), np.uint8), "")
    )
    assert data.table.groupby(np.array(patients))["source"].nunique().max() == 1
    for source, known in zip(data.table["source"], data.labels != UNKNOWN, strict=True):
        assert np.flatnonzero(known).tolist() == list(
            range(8) if source == "x" else range(int(source[-1]), 8, 3)
        )


def test_saved_predictions_and_weights_give_the_same_aca(tmp_path):
    def named(data):
        return replace(data, table=data.table.assign(image=data.table.index.astype(str)))

    phantoms = load_benchmark(PHANTOMS, Path(), 32)
    study, target = Study(out=str(tmp_path), device="cpu"), three_classes(PHANTOMS, Path(), 32)
    data = named(phantoms.partial())
    config = replace(method_rows(study, data)["MultiHeads"][0], steps=25, select="last")
    rows = {"row": (config, data)}
    results = study.run(rows)
    network = RunStore(study.folder, "cpu").model(Run(config, data, 0))
    outputs = predict_dataset(network, target, torch.device("cpu"), config.mixed_precision)
    answers = outputs[:, [0, 2, 5]].argmax(1)
    expected = balanced_accuracy_score(target.labels[:, 0], answers)
    assert len(set(answers)) > 1

    def aca(study, target):
        return [
            next(iter(r.sheet().values()))[0]
            for r in rescored(study, rows, results, target)["row"].records
        ]

    rendering = replace(study, only=[])
    assert aca(rendering, target) == []
    assert aca(rendering, named(target)) == pytest.approx([expected], abs=1e-5)
    for path in (study.folder / "runs").glob("*-on-*"):
        path.unlink()
    assert aca(replace(study, seeds=[1]), target) == []
    assert aca(study, target) == aca(rendering, target) == pytest.approx([expected], abs=1e-5)


def test_v1_costs_what_the_paper_prints():
    counts = count(
        Design(
            "psscreen-v1",
            profile_options("psscreen", "paper", "psscreen-v1"),
            512,
            [SCREENING_TASKS],
        )
    )
    assert counts["MiB"] == pytest.approx(177.8, rel=0.01)
    assert counts["GMACs_per_16"] == pytest.approx(661, rel=0.01)


def test_always_answering_no_scores_the_papers_accuracy(real_data, tmp_path):
    ((_, page),) = reproduce(
        ["clear/table03"], False, profile="small", data=str(real_data), out=str(tmp_path), seeds=0
    )
    table = (
        pd.read_csv(page.with_suffix(".csv")).query("metric == 'OA'").set_index(["method", "task"])
    )
    assert table.loc["Majority class", "mean"].to_dict() == dict(
        zip(TD_LABELS, [0.91, 0.7], strict=True)
    )
    assert table.loc["CLEAR-T", "status"].str.contains("not run: .*huggingface.co").all()
    assert str(real_data) not in page.read_text()


def test_the_open_sets_are_named_for_what_they_are(real_data):
    study = Study("small", str(real_data))
    datasets = [angiograms(real_data, 64), *oct_data(study), chest_data(study)]
    assert {data.name: len(data) for data in datasets} == {
        "angiograms of ffa_diagnosis": 100,
        "Noor OCT": 613,
        "UNAM OCT": 432,
        "a sample of ChestX-ray14 in three sites": 1200,
    }
