"""The page of verdicts, and rendering a results folder from its records."""

import json
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from retina_lib.data.cache import cache_images
from retina_lib.data.prepare import Preparation
from retina_lib.errors import InputError
from retina_lib.evaluation.claims import CLAIMS
from retina_lib.evaluation.summary import summary, write_summary
from retina_lib.evaluation.tables import published
from retina_lib.evaluation.verdicts import COSTLY, JUDGED, Claim, judge
from retina_lib.workflows import reproduce
from retina_lib.workflows.cli import main
from retina_lib.workflows.render import _hashing, check

RESULTS = Path(__file__).parent.parent / "results"
EVERY_CLAIM = [claim for claims in CLAIMS.values() for claim in claims]
ONE_SEED, WAITING, LACKING = "none: one seed", "not run: not trained yet", "not run: no weights"


def publish(folder, rivals, own="measured"):
    """A table of A against rivals, each given as its verdict or as why it is not run."""
    folder.mkdir(parents=True, exist_ok=True)
    run = {name: word for name, word in rivals.items() if not word.startswith("not run")}
    statuses = {"A": own} | rivals | dict.fromkeys(run, "measured")
    rows = [(name, status, 3 * (status == "measured")) for name, status in statuses.items()]
    pd.DataFrame(rows, columns=["method", "status", "seeds"]).to_csv(folder / "t.csv")
    lines = [("A", name, "d", "OA", 2.5, 1, 4, 3, word) for name, word in run.items()]
    columns = ["method", "baseline", "dataset", "metric", "mean", "ci_low", "ci_high", "seeds"]
    pd.DataFrame(lines, columns=[*columns, "verdict"]).to_csv(folder / "t_differences.csv")


def verdict(results):
    return judge(Claim("A is the best.", "t", "A", "[^A]"), results)[0]


@pytest.mark.parametrize(
    ("rivals", "expected"),
    [
        (["supported", "supported"], "supported"),
        (["supported", "inconclusive", ONE_SEED], "inconclusive"),
        (["supported", "contradicted", WAITING], "contradicted"),
        (["supported", ONE_SEED], "no verdict: one seed"),
        (["supported", WAITING], "not trained yet"),
        (["supported", LACKING], "supported"),
        ([WAITING, LACKING], "not trained yet"),
        ([f"not run: {COSTLY}"], "not trained yet"),
        ([LACKING], "not testable here"),
    ],
)
def test_the_least_favourable_comparison_decides(rivals, expected, tmp_path):
    publish(tmp_path / "small", dict(zip("BCD", rivals, strict=False)))
    assert verdict(tmp_path).verdict == expected


@given(st.lists(st.sampled_from([*JUDGED, ONE_SEED, WAITING, LACKING]), min_size=1, max_size=4))
def test_support_needs_every_row_that_can_be_run(rivals):
    with TemporaryDirectory() as folder:
        publish(Path(folder, "open"), dict(zip("BCDE", rivals, strict=False)))
        found = verdict(Path(folder)).verdict
    assert (found == "supported") == (set(rivals) - {LACKING} == {"supported"})
    assert (found == "contradicted") == ("contradicted" in rivals)
    assert (found == "not testable here") == (set(rivals) == {LACKING})


@pytest.mark.parametrize(
    ("small", "large", "profile"),
    [
        ("contradicted", "inconclusive", "open"),
        ("contradicted", ONE_SEED, "small"),
        (ONE_SEED, ONE_SEED, "open"),
        (ONE_SEED, WAITING, "small"),
    ],
)
def test_the_largest_profile_with_the_evidence_speaks(small, large, profile, tmp_path):
    for name, word in {"smoke": "supported", "small": small, "open": large}.items():
        publish(tmp_path / name, {"B": word})
    assert verdict(tmp_path).profile == profile


def test_a_new_page_and_a_new_claim_appear(tmp_path, monkeypatch):
    rivals = {"B": "supported", "C": "supported", "D": LACKING, "E": f"not run: {COSTLY}"}
    publish(tmp_path / "small" / "beyond", rivals)
    page = "# Beyond the papers: my idea\n\nOwn data. Seeds 0, 1, 2.\n"
    (tmp_path / "small" / "beyond" / "t.md").write_text(page)
    monkeypatch.setitem(CLAIMS, "Ours", [Claim("A is best.", "beyond/t")])
    text = summary(tmp_path, ["beyond/t", "beyond/u"])
    for line in [
        "- [My idea](small/beyond/t.md) (small)",
        "- A is best: **supported** for the rows that are run, at [small](small/beyond/t.md).",
        "A − B, d OA: 2.5 [1.0, 4.0], 3 seeds.",
        "| Ours | 1 | 1 | 0 | 0 | 0 | 0 | 0 |",
        "| beyond/t | [small](small/beyond/t.md) | 5 | 3 | 3 | 0 | 1 | 1 | Own data. |",
        "| beyond/u | no table yet |",
    ]:
        assert line in text


@pytest.mark.parametrize(
    ("scores", "seeds", "expected"),
    [([50, 50.9], 3, "supported"), ([50, 52], 3, "inconclusive"), ([50, 50], 1, "no verdict")],
)
def test_a_flat_sweep_supports_stability(scores, seeds, expected, tmp_path):
    (claim,) = (claim for claim in EVERY_CLAIM if "KL weight" in claim.text)
    (tmp_path / "small" / "clear").mkdir(parents=True)
    rows = {"method": ["CLEAR-T, λ = 0.1", "CLEAR-T, λ = 0.2"], "mean": scores, "seeds": seeds}
    same = {"dataset": "d", "metric": "OA", "published": None, "status": "measured"}
    pd.DataFrame(rows | same).to_csv(tmp_path / "small" / "clear" / "figure05.csv")
    assert judge(claim, tmp_path)[0].verdict.startswith(expected)


def test_another_readme_and_a_damaged_table_are_named(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.warns(UserWarning, match="left alone"):
        write_summary(tmp_path, [])
    assert (tmp_path / "README.md").read_text() == "mine"
    publish(tmp_path / "small", {"B": "supported"})
    (tmp_path / "small" / "t_differences.csv").write_text("")
    with pytest.raises(InputError, match=r"t_differences\.csv cannot be read"):
        verdict(tmp_path)


def test_every_numbered_result_has_a_claim():
    names = {claim.experiment for claim in EVERY_CLAIM} - {""}
    numbered = {name for name in reproduce.experiments() if name[-1].isdigit()}
    assert numbered - {"psscreen/table01"} <= names <= set(reproduce.experiments())


def test_the_committed_verdicts_follow_from_the_committed_tables():
    page = (RESULTS / "README.md").read_text(encoding="utf-8")
    assert page == summary(RESULTS, reproduce.experiments()), "Run `retina render --readme`."
    assert all((RESULTS / link).exists() for link in re.findall(r"\]\((.+?)\)", page))


def test_the_notes_on_the_papers_hold_in_their_tables():
    def printed(name):
        return pd.Series(published(name)).sort_index()

    kappas = printed("psscreen_v2_table04")[:, :, :, "QWK"].groupby(level=0).mean()
    assert kappas[["BoostLU", "HST"]].round(1).tolist() == [18.1, 45.8]
    floor = 2 * printed("psscreen_v2_table02").droplevel(3) - 100
    short = floor - printed("psscreen_v2_table03").droplevel(3)
    assert min(short["PSScreen V1", "PALM", "PM"], short["CALDNR", "Kaggle-CAT", "normal"]) > 0.15
    for key, value in printed("psscreen_v2_table08")["T"].items():
        table = {"Unseen": 4, "ODIR": 5}.get(key[0], 2 if key[2] == "mF" else 3)
        assert published(f"psscreen_v2_table{table:02}")["MultiHeads", *key] == value
    own = printed("clear_mamba_table02").droplevel([1, 2]).unstack()
    assert own["AUC"].filter(like="CLEAR").max() < own["AUC"].filter(like="Med").min()
    gains = [own["F1"][f"CLEAR-{size}"] - own["F1"][f"MedMamba-{size}"] for size in "TSB"]
    assert gains == pytest.approx([3.6, 6.4, 4.4], abs=0.05)
    assert (printed("clear_mamba_table05")[:, :, :, "AUC"] > 0.742).sum() == 5


# Rendering

EXPERIMENT = """
from retina_lib.data.phantoms import grading_phantoms
from retina_lib.evaluation.cells import grading_cells
from retina_lib.evaluation.exhibit import Exhibit
from retina_lib.evaluation.tables import score_table
from retina_lib.training.profiles import constant_config
from retina_lib.workflows.study import Study

study = Study.of_notebook(globals())
dataset = grading_phantoms(20 if data else 15, 32)
results = study.run({"Constant": (constant_config(dataset), dataset)})
table = score_table(results, grading_cells(dataset, ["OA"]), {})
Exhibit("Own", results, tables={"": table}).save(study.folder / "own" / "t")
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A project of one experiment, with its results from two seeds."""
    root = tmp_path_factory.mktemp("project")
    cell = {"cell_type": "code", "id": "a", "metadata": {"tags": ["parameters"]}}
    cells = [cell | {"source": source} for source in ("", EXPERIMENT)]
    (root / "nbs" / "experiments" / "own").mkdir(parents=True)
    (root / "nbs" / "experiments" / "own" / "t.ipynb").write_text(json.dumps({"cells": cells}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reproduce, "project_root", lambda: root)
        options = ["--profile", "small", "--seeds", "0", "1", "--device", "cpu", "--no-kernel"]
        assert main(["reproduce", *options, "--out", str(root / "results")]) == 0
    return root


@pytest.fixture
def results(project, tmp_path, monkeypatch):
    monkeypatch.setattr(reproduce, "project_root", lambda: project)
    return shutil.copytree(project / "results", tmp_path / "results")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_hashing_gives_the_caches_fingerprint_and_pixels(tmp_path):
    first, *rest = map(
        Image.fromarray, np.random.default_rng(0).integers(0, 256, (3, 9, 9, 3), "u1")
    )
    first.save(tmp_path / "one.png")
    first.save(tmp_path / "three.tiff", save_all=True, append_images=rest)
    names = [str(tmp_path / name) for name in ("three.tiff", "one.png", "three.tiff#2", "one.png")]
    (pack, pixels), (own, lazy) = (f(names, Preparation(8)) for f in (cache_images, _hashing()))
    assert (own.pixel_id, own.pictures, lazy.shape) == (pack.pixel_id, pack.pictures, pixels.shape)
    for rows in (2, [3, 0], slice(1, None), np.array([], int)):
        np.testing.assert_array_equal(lazy[rows], pixels[rows])


def test_the_check_finds_edits_and_rendering_mends_them(results):
    assert check(results) == []
    before = contents(results)
    for name in ("small/own/t.md", "README.md"):
        (results / name).write_text((results / name).read_text() + "edited\n")
    (results / "small" / "own" / "t.csv").write_text("method,status,seeds\nA,measured,1\n")
    (results / "small" / "own" / "old.png").touch()
    edited = contents(results)
    found = [line.split(":")[0] for line in check(results)]
    assert found == ["README.md", "small/own/t.csv", "small/own/t.md", "small/own/old.png"]
    assert contents(results) == edited
    (results / "small" / "own" / "old.png").unlink()
    assert main(["render", "--out", str(results)]) == 0 and contents(results) == before


def test_stale_and_orphaned_records_are_named_and_kept(results, capsys):
    runs = results / "small" / "runs"
    stale, current = sorted(runs.glob("*.json"))
    stale.write_text(json.dumps(json.loads(stale.read_text()) | {"revision": 0}))
    shutil.copy(current, runs / "constant-0.json")
    (runs / f"{current.stem}.tsne.npz").touch()
    before = contents(runs)
    assert main(["render", "--out", str(results)]) == 1
    named = set(re.findall(r"small/runs/(\S+): stale", capsys.readouterr().out))
    assert named == {stale.name, f"{stale.stem}.npz", "constant-0.json", f"{current.stem}.tsne.npz"}
    assert contents(runs) == before


@pytest.mark.parametrize(
    "command",
    [["render"], ["render", "--check"], ["reproduce", "--profile=small", "--no-kernel", "--only"]],
)
def test_other_data_leave_the_tables_and_say_why(command, results, tmp_path, capsys):
    before = contents(results)
    assert main([*command, "--out", str(results), "--data", str(tmp_path)]) == 1
    said = "".join(capsys.readouterr())
    assert "fingerprint" in said and "stale" not in said and "Delete" not in said
    assert contents(results) == before


def test_without_data_the_verdicts_are_still_written(tmp_path, capsys):
    (folder := tmp_path / "small" / "psscreen").mkdir(parents=True)
    for path in (RESULTS / "small" / "psscreen").glob("table05*"):
        shutil.copy(path, folder)
    assert main(["render", "--out", str(tmp_path), "--data", str(tmp_path)]) == 1
    said = capsys.readouterr().out
    assert "small/psscreen/table05: not rendered" in said and "https://" in said
    page = (tmp_path / "README.md").read_text()
    assert "PSScreen V2 − MultiHeads, ODIR mQWK" in page
    (tmp_path / "README.md").unlink()
    assert main(["render", "--readme", "--out", str(tmp_path)]) == 0
    assert (tmp_path / "README.md").read_text() == page
