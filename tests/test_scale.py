import json
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from test_training import tiny

from retina_lib.data.phantoms import grading_phantoms
from retina_lib.data.tasks import to_targets
from retina_lib.errors import InputError
from retina_lib.models.decoupling import DecouplingHead
from retina_lib.training import devices
from retina_lib.training.cluster import Cluster
from retina_lib.training.compiling import compile_gradients, repays
from retina_lib.training.step import Stepper
from retina_lib.training.store import Run, RunStore, count_sharers
from retina_lib.training.trainer import build_method, fit
from retina_lib.workflows.cli import main


@pytest.fixture(scope="module")
def data():
    return grading_phantoms(40, 32)


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    """A head that computes nothing and a worker, which talk to no other host."""
    # Even with its statistics off, a head asks cloud metadata services where it runs, unless it
    # finds a launcher's file, and reports that the statistics are off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name, value in {
            "HOME": str(tmp_path),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use the loopback address
            "RAY_memory_monitor_refresh_ms": "0",
        }.items():
            monkeypatch.setenv(name, value)
        nodes = pytest.importorskip("ray.cluster_utils").Cluster()
        try:
            nodes.add_node(num_cpus=0, num_gpus=0, include_dashboard=False)
            yield nodes, nodes.add_node(num_cpus=1, num_gpus=0)
        finally:
            nodes.shutdown()


def test_ray_resumes_the_run_of_a_lost_node(two_nodes, set_threads, data, tmp_path, capsys):
    set_threads(1)  # as on a node: another number of threads rounds its sums differently
    nodes, worker = two_nodes
    assert nodes.address.startswith("127.0.0.1:")
    store, run = RunStore(tmp_path, "cpu", 0), Run(tiny("multiheads", steps=60), data, 0)
    with ThreadPoolExecutor(1) as pool:
        grid = pool.submit(Cluster(nodes.address).train, store, [run])
        while not (saved := list(store.work.glob("*-r?.pt"))):
            assert not grid.done(), grid.result()
            time.sleep(0.01)
        nodes.remove_node(worker, allow_graceful=False)
        time.sleep(2)  # a worker outlives its node by a moment
        checkpoint = torch.load(saved[0])
        assert not store.find(run) and checkpoint["progress"]["step"] < 60
        checkpoint["progress"]["seconds"] = 1e5  # a run that starts afresh will not have this
        torch.save(checkpoint, saved[0])
        nodes.add_node(num_cpus=1, num_gpus=0)
        grid.result(timeout=600)
    facts, (alone,) = store.find(run).facts, RunStore(tmp_path / "local", "cpu").get([run])
    assert facts["seconds"] > 1e5
    assert facts["curves"] == [pytest.approx(row, rel=1e-3) for row in alone.facts["curves"]]

    capsys.readouterr()
    command = ["reproduce", "clear/table05", "--only", "CLEAR-T", "--no-kernel", "--device", "cpu"]
    assert main([*command, "--out", str(tmp_path), "--ray", nodes.address]) == 0
    (record,) = (tmp_path / "smoke" / "runs").glob("*.json")
    assert json.loads(record.read_text())["config"]["method"] == "clear"
    assert "\nRun 1" not in "\n" + capsys.readouterr().err  # nothing was trained here
    assert not Cluster(nodes.address).uses_gpus("auto")
    assert Cluster(nodes.address).uses_gpus("cuda")
    unlabelled = replace(run, data=data.split("test"))
    with pytest.raises(InputError, match=r"^grading-phantoms has no labelled train"):
        Cluster(nodes.address).train(store, [unlabelled])


def test_a_grid_shares_the_cost_of_compiling(data, monkeypatch):
    config, gpu = tiny("clear", image_size=224, batch_size=96, steps=4000), torch.device("cuda")
    runs = [Run(config, data, 0), Run(replace(config, learning_rate=1), data, 0)]
    runs += [Run(config, data, 1), Run(config, data, 1), Run(tiny("clear"), data, 0)]
    assert list(count_sharers(runs).values()) == [3, 3, 3, 1]
    assert repays(config, gpu, 3) and not repays(config, gpu)
    assert not repays(config, torch.device("cpu"), 99)
    monkeypatch.setenv("RETINA_COMPILE", "never")
    assert not repays(config, gpu, 99)


@pytest.mark.parametrize("name", ["clear", "psscreen-v2"])
def test_a_step_traces_as_one_graph_with_the_plain_gradients(name, data, monkeypatch):
    monkeypatch.setattr(devices, "Shortcuts", nullcontext)  # as on a GPU
    config, pixels = tiny(name, mixed_precision=False), torch.tensor(data.images()[:6])
    targets, results, graphs = torch.tensor(to_targets(data.labels, data.tasks))[:6], [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for traced in (True, False):
        method = build_method(config, data, 0)
        method.begin_step(0.9)
        plain = Stepper(method, config, torch.device("cpu")).gradients
        results.append((compile_gradients(plain, backend) if traced else plain)(pixels, targets))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    assert len(graphs) == 1


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_pooling_of_an_odd_map_has_the_plain_gradient():
    pool, x = DecouplingHead(1, torch.eye(2), 4, 4).pool, torch.ones(1, 1, 3, 3, requires_grad=True)
    (found,) = compile_gradients(lambda x: torch.autograd.grad(pool(x).sum(), x))(x)
    share = torch.tensor([0.5, 0.5, 1])
    torch.testing.assert_close(found[0, 0], share[:, None] * share)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["clear", "psscreen-v2"])
def test_a_compiled_run_on_a_gpu_learns_like_a_plain_one(name, data, monkeypatch):
    losses = []
    for rule in ("always", "never"):
        monkeypatch.setenv("RETINA_COMPILE", rule)
        curves = fit(tiny(name, steps=80), data, 0, "cuda")[1].curves
        losses.append([row["model"] for row in curves])
    assert losses[0] == pytest.approx(losses[1], rel=0.15)  # they draw other random numbers
