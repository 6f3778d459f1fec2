import hashlib
import http.server
import io
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.layout_engine import ConstrainedLayoutEngine

from retina_lib.data import retinamnist
from retina_lib.data.benchmark import OPEN, PHANTOMS, load_benchmark
from retina_lib.data.tasks import DR_GRADE
from retina_lib.errors import InputError, Unavailable
from retina_lib.evaluation.claims import CLAIMS
from retina_lib.evaluation.summary import summary
from retina_lib.evaluation.tables import COLUMNS
from retina_lib.evaluation.verdicts import JUDGED, judge
from retina_lib.metrics.scoring import score
from retina_lib.training import store
from retina_lib.training.cluster import Cluster
from retina_lib.training.profiles import profile_config
from retina_lib.workflows import render, reproduce, transfer
from retina_lib.workflows.cli import main
from retina_lib.workflows.rows import mamba_rows, resnet_rows
from retina_lib.workflows.study import Study

RESULTS = Path(__file__).parent.parent / "results"


NUMBERED = {
    "psscreen": {"table": range(1, 15), "figure": range(3, 8)},
    "clear": {"table": range(2, 6), "figure": range(4, 8)},
}
COUNTS = ("psscreen/table01", "psscreen/table13")  # nothing is trained for these
THROUGH_PAPERMILL = "psscreen/table14"


def test_every_numbered_result_is_listed_with_its_data_and_cost(capsys):
    assert main(["reproduce", "--list"]) == 0
    listed = capsys.readouterr().out
    for paper, kinds in NUMBERED.items():
        for kind, number in ((kind, n) for kind, numbers in kinds.items() for n in numbers):
            entry = rf"{paper}/{kind}{number:02} .*, {kind.title()} {number}: .+"
            assert re.search(entry + r"\n +Data: .+\n +Cost: .+", listed), entry


@pytest.fixture
def hurried(monkeypatch):
    """Fewer bootstrap replicates, and figures drawn without layout."""
    monkeypatch.setattr(ConstrainedLayoutEngine, "execute", lambda *_: None)
    monkeypatch.setattr(store, "REPLICATES", 20)
    monkeypatch.setattr(transfer, "REPLICATES", 20)


def check_smoke(name, out):
    stem = out / "smoke" / name
    table, page = pd.read_csv(stem.with_suffix(".csv")), stem.with_suffix(".md").read_text()
    run = table[~table["status"].str.startswith("not run: ")]
    assert list(table) == COLUMNS and set(run["status"]) == {"synthetic"}, name
    assert run["mean"].notna().any() and table.drop(run.index)["mean"].isna().all(), name
    assert "synthetic" in page.lower() and "not trained yet" not in page, name
    if not name.startswith("beyond/"):
        assert "SYNTHETIC" in page and (name == COUNTS[0] or "tiny stand-in" in page), name
    if not name.startswith(("beyond/", *COUNTS)):
        assert stem.with_suffix(".png").exists(), name
        assert set(pd.read_csv(f"{stem}_differences.csv")["verdict"]) == {"none: synthetic"}, name


def check_claims(names, out):
    """Each claim finds its comparisons in its experiment's table, and phantoms earn no verdict."""
    assert "](smoke/" not in (out / "README.md").read_text()
    (out / "smoke").rename(out / "small")
    other_rows = ("psscreen/figure03", "psscreen/table13")  # smoke has stand-ins for theirs
    for claim in (claim for claims in CLAIMS.values() for claim in claims):
        if claim.experiment in names:
            (finding,) = judge(claim, out)
            assert finding.verdict not in JUDGED, claim.text
            assert len(finding.comparisons) or claim.experiment in other_rows, claim.text
    page = summary(out, names)
    assert all(f"](small/{name}.md)" in page for name in names)


@pytest.mark.parametrize("folder", sorted({name.split("/")[0] for name in reproduce.experiments()}))
def test_every_experiment_runs_at_smoke(folder, hurried, tmp_path):
    names = [name for name in reproduce.experiments([folder]) if name != THROUGH_PAPERMILL]
    assert (
        main(["reproduce", *names, "--out", str(tmp_path), "--device", "cpu", "--no-kernel"]) == 0
    )
    for name in names:
        check_smoke(name, tmp_path)
    check_claims(names, tmp_path)


def test_an_experiment_runs_through_papermill(tmp_path):
    assert main(["reproduce", THROUGH_PAPERMILL, "--out", str(tmp_path), "--device", "cpu"]) == 0
    check_smoke(THROUGH_PAPERMILL, tmp_path)
    assert "image/png" in (tmp_path / "smoke" / "work" / f"{THROUGH_PAPERMILL}.ipynb").read_text()
    check_claims([THROUGH_PAPERMILL], tmp_path)


def test_plain_papermill_refuses_a_misspelt_parameter(tmp_path):
    notebook = reproduce.experiments()["clear/table05"]
    command = [
        sys.executable,
        "-m",
        "papermill",
        notebook,
        tmp_path / "out.ipynb",
        "-p",
        "epocs",
        "1",
        "-p",
        "out",
        tmp_path,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "Did you mean 'epochs'" in done.stderr
    assert not (tmp_path / "smoke").exists()


def test_a_dead_kernel_fails_promptly_and_leaves_no_table(tmp_path, monkeypatch):
    import nbformat

    notebook = nbformat.read(reproduce.experiments()["clear/table05"], 4)
    notebook.cells.insert(2, nbformat.v4.new_code_cell("import os; os._exit(1)"))
    nbformat.write(notebook, tmp_path / "dies.ipynb")
    monkeypatch.setattr(
        reproduce, "experiments", lambda names: {"clear/table05": tmp_path / "dies.ipynb"}
    )
    with pytest.raises(InputError, match="kernel died"):
        list(reproduce.reproduce(out=str(tmp_path)))
    assert not list(tmp_path.rglob("*.csv"))


def test_a_fault_in_the_kernel_arrives_as_a_message(tmp_path, monkeypatch):
    import nbformat

    source = "from retina_lib.errors import BadImage; raise BadImage('a.png', 'blank', 'black')"
    notebook = nbformat.read(reproduce.experiments()["clear/table05"], 4)
    notebook.cells.insert(2, nbformat.v4.new_code_cell(source))
    nbformat.write(notebook, tmp_path / "bad.ipynb")
    monkeypatch.setattr(reproduce, "experiments", lambda names: {"a/b": tmp_path / "bad.ipynb"})
    with pytest.raises(InputError, match=r"^a\.png is blank: black$"):
        list(reproduce.reproduce(out=str(tmp_path)))


def test_missing_data_is_not_run_and_says_where_to_get_it(tmp_path, capsys):
    arguments = [
        "--profile",
        "paper",
        "--data",
        str(tmp_path),
        "--out",
        str(tmp_path),
        "--no-kernel",
    ]
    assert main(["reproduce", "psscreen/table02", *arguments]) == 1
    assert "not run" in (message := capsys.readouterr().err) and "kaggle.com" in message
    assert not list(tmp_path.iterdir())


def test_all_committed_results_follow_from_the_committed_records(real_data, monkeypatch):
    monkeypatch.setattr(ConstrainedLayoutEngine, "execute", lambda *_: None)
    assert render.check(RESULTS, str(real_data)) == []


def test_the_open_profile_has_every_size_at_the_papers_settings(real_data):
    study = Study("open", str(real_data))
    data = study.grading_data()
    assert [len(data.split(name)) for name in ("train", "val", "test")] == [1080, 120, 400]
    assert np.bincount(data.split("test").labels[:, 0]).tolist() == [174, 46, 92, 68, 20]
    configs = [
        config
        for config, _ in (
            resnet_rows(study, data) | mamba_rows(study, data, "{}", "clear")
        ).values()
    ]
    assert len(configs) == 7
    assert {(c.steps, c.batch_size, c.learning_rate, c.optimiser) for c in configs} == {
        (1200, 96, 1e-3, "adam")
    }


def test_a_cpu_trains_a_costly_row_only_by_name(tmp_path):
    study = Study(out=str(tmp_path), device="cpu")
    data = study.grading_data()
    grid = mamba_rows(study, data, "{}", "classifier")
    statuses = [result.status for result in study.run(grid).values()]
    assert statuses == ["synthetic", *["not run: left to a GPU"] * 2]
    Study(out=str(tmp_path), device="cpu", only="S").run(grid)
    assert [name for name, result in study.run(grid).items() if result.seeds] == ["T", "S"]


def test_a_cluster_with_gpus_gets_the_costly_rows_from_a_machine_without(tmp_path, monkeypatch):
    sent = []

    def train(_, store, runs):
        sent.extend(run.config.options["backbone"] for run in runs)
        raise InterruptedError

    monkeypatch.setattr(Cluster, "uses_gpus", lambda *_: True)
    monkeypatch.setattr(Cluster, "train", train)
    study = Study(out=str(tmp_path), device="cuda", ray="auto")
    with pytest.raises(InterruptedError):
        study.run(mamba_rows(study, study.grading_data(), "{}", "classifier"))
    assert sent == ["medmamba_tiny", "medmamba_small", "medmamba_base"]


def test_the_open_benchmark_shows_each_site_only_its_labels(real_data):
    data = load_benchmark(OPEN, real_data, 128).partial()
    train, test = data.split("train"), data.split("test")
    known = train.table.groupby("source")[[task.name for task in data.tasks]].count()
    assert {source: set(row.index[row > 0]) for source, row in known.iterrows()} == {
        "odir-a": {"normal", "cataract", "pm"},
        "odir-b": {"glaucoma", "amd", "hr"},
        "eyepacs": {"dr_grade"},
        "aptos": {"dr_grade"},
        "hygd": {"glaucoma"},
        "kaggle_hr": {"hr"},
    }
    assert len(train) == 3268 + 659 + 549 + 433 + 59
    assert test.table["source"].value_counts()[["odir", "idrid", "kaggle_cat", "hrf"]].tolist() == [
        1340,
        525,
        211,
        45,
    ]
    assert set(test.table.index).isdisjoint(data.table[data.table["split"] != "test"].index)


def test_one_task_is_scored_on_the_same_resamplings():
    benchmark = load_benchmark(PHANTOMS, Path(), 32)
    whole, single = (
        data.split("test") for data in (benchmark.partial(), benchmark.single(DR_GRADE))
    )
    probabilities = np.random.default_rng(0).random((len(whole), 11))
    sheet = score(whole, probabilities, 20, ["QWK"])
    for key, values in score(single, probabilities[:, 6:], 20, ["QWK"]).items():
        np.testing.assert_array_equal(values, sheet[key])


def test_a_misspelt_setting_is_refused(tmp_path, monkeypatch):
    data = Study().grading_data()
    monkeypatch.setenv("RETINA_SETTINGS", str(tmp_path / "own.ini"))
    for text, hint in [
        ("[clear]\nepocs = 1", "epochs"),
        ("[clear.smal]", "clear.small"),
        ("[clear]\noption.hca = 1", "hac"),
    ]:
        (tmp_path / "own.ini").write_text(text)
        with pytest.raises(InputError, match=f"Did you mean '{hint}'"):
            profile_config("clear", "small", "clear", data)


@pytest.fixture
def served(monkeypatch, tmp_path):
    """Stands in for RetinaMNIST's host, on this machine. The test sets what it sends."""
    body = bytearray()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(retinamnist, "URL", f"http://127.0.0.1:{server.server_port}/file")
        monkeypatch.setenv("RETINA_CACHE", str(tmp_path / "cache"))
        yield body
        server.shutdown()


def test_a_download_is_checked_and_kept(served, tmp_path, monkeypatch):
    arrays, buffer = (
        {"images": np.zeros((2, 28, 28, 3), np.uint8), "labels": [[0], [4]]},
        io.BytesIO(),
    )
    np.savez(buffer, **{f"{s}_{k}": v for s in ("train", "val", "test") for k, v in arrays.items()})
    monkeypatch.setattr(retinamnist, "MD5", hashlib.md5(buffer.getvalue()).hexdigest())
    served[:] = buffer.getvalue()[:-9]
    with pytest.raises(Unavailable, match=f"127.0.0.1.*{retinamnist.MD5}.*retinamnist.npz"):
        retinamnist.retinamnist(tmp_path / "data")
    for sent in (buffer.getvalue(), b""):
        served[:] = sent
        assert retinamnist.retinamnist(tmp_path / "data").labels.ravel().tolist() == [0, 4] * 3


def test_the_demo_says_when_it_falls_back_to_phantoms(served, tmp_path, monkeypatch, capsys):
    (tmp_path / "own.ini").write_text(
        "[clear.demo]\nsteps = 2\nvalidations = 1\n"
        'option.architecture = {"depths": [1], "dims": [8]}\n'
        "[psscreen.demo]\nsteps = 2\nimage_size = 32"
    )
    monkeypatch.setenv("RETINA_SETTINGS", str(tmp_path / "own.ini"))
    assert main(["demo", "--data", str(tmp_path), "--out", str(tmp_path)]) == 0
    printed, report = capsys.readouterr().out, tmp_path / "demo" / "report.html"
    assert all(
        words in printed for words in ["phantoms instead", "CLEAR-T", "PSScreen V2", str(report)]
    )
    assert report.read_text().count("data:image/png") == 3
