import gc
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import settings
from safetensors import safe_open

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

gc.set_threshold(100_000)  # with PyTorch loaded, each collection has a million objects to walk

ROOT = Path(__file__).parent.parent

if not shutil.which("nvidia-smi"):  # this has to be set before anything imports Triton
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["RETINA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real sample data, which is not distributed with the project."""
    folder = Path(os.environ.get("RETINA_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        stop = pytest.fail if os.environ.get("RETINA_REQUIRE_DATA") else pytest.skip
        stop(f"no real data in {folder}; set RETINA_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def golden():
    """Loads the tensors and the settings of one file of the authors' outputs."""

    from safetensors.torch import load_file

    def load(name):
        path = ROOT / "tests" / "golden" / f"{name}.safetensors"
        with safe_open(path, "pt") as file:
            return load_file(path), json.loads(file.metadata()["config"])

    return load


def hurry_the_interpreter(monkeypatch):
    """Spares it two chores that take half its time: set-up at each call, and overflow checks."""
    from triton.runtime import interpreter

    kind, ready = interpreter.InterpretedFunction, set()
    launch, set_up_and_call = kind.run, kind.__call__

    def call(function, *args, **kwargs):
        if function in ready:
            return function.rewrite()(*args, **kwargs)
        ready.add(function)
        return set_up_and_call(function, *args, **kwargs)

    monkeypatch.setattr(kind, "__call__", call)
    monkeypatch.setattr(
        kind, "run", lambda *args, **kwargs: ready.clear() or launch(*args, **kwargs)
    )
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)


@pytest.fixture(params=["plain", "numba", "triton"])
def backend(request, monkeypatch):
    """Sends the scan to one back end, and gives the device to use. Triton may be interpreted."""
    import torch

    from retina_lib.scan.operator import KERNELS

    if request.param == "plain":
        monkeypatch.delitem(KERNELS, "cpu")
    elif request.param == "triton":
        if torch.cuda.is_available():
            monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
            return "cuda"
        if "cuda" not in KERNELS or not os.environ.get("TRITON_INTERPRET"):
            pytest.skip("needs Triton, with a GPU or TRITON_INTERPRET=1")
        monkeypatch.setitem(KERNELS, "cpu", KERNELS["cuda"])
        hurry_the_interpreter(monkeypatch)
    return "cpu"


@pytest.fixture
def slow():
    """Called with True, skips a test that would take minutes, unless those are asked for."""

    def skip_if(is_slow):
        if is_slow and not os.environ.get("RETINA_SLOW_TESTS"):
            pytest.skip("slow; set RETINA_SLOW_TESTS=1")

    return skip_if


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def set_threads():
    """Sets PyTorch's number of threads until the test ends."""
    import torch  # only after TRITON_INTERPRET is set

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
