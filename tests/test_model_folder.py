"""Saving, loading, importing and exporting models."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from test_training import ByMethod, random_clip

import retina_lib
from retina_lib.data.tasks import DR_GRADE, Task
from retina_lib.errors import InputError
from retina_lib.methods.registry import METHODS, method_class
from retina_lib.workflows import export as exporting
from retina_lib.workflows.checkpoints import import_medmamba
from retina_lib.workflows.cli import main
from retina_lib.workflows.model import Model, load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*prepared pictures slightly differently")

FORMAT_1 = Path(__file__).parent / "fixtures" / "model-v1"
PIXELS = np.random.RandomState(0).randint(256, size=(2, 32, 32, 3)).astype(np.uint8)
PIXELS[1] //= 4
MAMBA = {"architecture": {"depths": [1], "dims": [8], "d_state": 3}}
RESNET = {"backbone": "test_resnet"}
TEXT = RESNET | {"neck_width": 8, "attention_width": 8, "descriptions": {"amd": "spots"}}
OPTIONS = ByMethod(
    {
        "boostlu": RESNET,
        "caldnr": TEXT,
        "classifier": MAMBA,
        "clear": MAMBA,
        "constant": {},
        "default": {"backbone": "test_vit", "members": 2, "hidden": 8},
        "exam-fusion": RESNET,
        "exam-scan": RESNET,
        "hst": TEXT,
        "multiheads": RESNET,
        "psscreen-v1": TEXT,
        "psscreen-v2": TEXT,
        "sarb": TEXT,
        "sst": TEXT,
        "zero-shot": random_clip,
    }
)
# One method for each way of predicting. PSScreen V1 and CALDNR predict as PSScreen V2 does, and
# SARB and HST as SST does.
EXPORTED = [
    "boostlu",
    "classifier",
    "clear",
    "constant",
    "default",
    "multiheads",
    "psscreen-v2",
    "sst",
    "zero-shot",
]


def random_model(name):
    torch.manual_seed(0)
    kind, tasks = (
        method_class(name),
        [DR_GRADE] if OPTIONS[name] is MAMBA else [Task("amd"), DR_GRADE],
    )
    method = kind(tasks, kind.parse(OPTIONS[name]), 32, fetch=False)
    for key, value in method.state_dict().items():
        if value.is_floating_point() and not key.endswith("running_var"):
            value += torch.rand_like(value) if name == "constant" else 0.1 * torch.randn_like(value)
    return Model(method, crop=True)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "model")


@pytest.fixture
def offline(monkeypatch):
    """Fails a test in which timm or a text encoder would fetch, or anything would be unpickled."""
    create = timm.create_model

    def checked(name, pretrained, **kwargs):
        assert not pretrained and ":" not in name and "checkpoint_path" not in kwargs
        return create(name, pretrained=False, **kwargs)

    monkeypatch.setattr(timm, "create_model", checked)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled"))
    monkeypatch.setattr("retina_lib.models.text.embed", lambda *_: pytest.fail("text encoder"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_format_1_keeps_its_answers(offline, device):
    model = retina_lib.load_model(FORMAT_1, device)
    assert model.tasks == (Task("amd", "binary", ("no", "yes")),)
    assert model.thresholds == {"amd": 0.4} and model.device.type == device
    tolerance = 1e-5 if device == "cpu" else 1e-2
    np.testing.assert_allclose(
        model.probabilities(PIXELS), [[0.481128], [0.666132]], atol=tolerance
    )


@pytest.mark.parametrize("name", METHODS)
def test_every_method_loads_offline(name, tmp_path, offline):
    model = random_model(name)
    save_model(model, tmp_path)
    state = torch.get_rng_state()
    expected = load_model(tmp_path).probabilities(PIXELS)
    assert torch.equal(state, torch.get_rng_state())
    np.testing.assert_allclose(expected, model.probabilities(PIXELS), atol=1e-5)
    assert name == "constant" or abs(expected[0] - expected[1]).max() > 1e-3


@pytest.mark.parametrize("name", EXPORTED)
def test_every_way_of_predicting_exports(name, tmp_path, offline):
    model, file = random_model(name), tmp_path / "model.onnx"
    save_model(model, tmp_path)
    expected = model.probabilities(PIXELS)
    assert main(["export", str(tmp_path), "--out", str(file)]) == 0
    session, proto = onnxruntime.InferenceSession(file), onnx.load(file)
    for rows in ([1], [0, 1, 0]):
        images = PIXELS[rows].transpose(0, 3, 1, 2) / np.float32(255)
        np.testing.assert_allclose(
            session.run(None, {"images": images})[0], expected[rows], atol=1e-4
        )
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {""}
    assert sum(node.op_type == "Scan" for node in proto.graph.node) == (OPTIONS[name] is MAMBA)
    assert json.loads(proto.metadata_props[0].value)["outputs"][-1] == "dr_grade_4"
    assert str(Path(retina_lib.__file__).parent).encode() not in file.read_bytes()


@pytest.mark.parametrize("name", ["exam-fusion", "exam-scan"])
def test_a_model_of_exams_is_not_exported(name, tmp_path):
    save_model(random_model(name), tmp_path / "model")
    with pytest.raises(InputError, match=r"reads exams.*retina predict"):
        exporting.export(tmp_path / "model", tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_an_export_that_differs_is_not_kept(tmp_path, monkeypatch):
    save_model(random_model("constant"), tmp_path / "model")
    convert, other = exporting.to_onnx, random_model("constant")
    other.method.counts[0, 0] += 0.001
    monkeypatch.setattr(exporting, "to_onnx", lambda _, example: convert(other, example))
    with pytest.raises(InputError, match="differs from PyTorch"):
        exporting.export(tmp_path / "model", tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    "place, value, message",
    [
        ("format", 3, "Upgrade"),
        ("method.name", "os.system", "Unknown method"),
        ("method.options.backbone", "hf-hub:someone/medmamba", "not a name from timm"),
        ("method.options.backbone", "local-dir:.", "not a name from timm"),
        ("method.options.architecture.checkpoint_path", "x.pth", "architecture key"),
        ("method.options.architecture.pretrained_cfg_overlay", {"file": "x"}, "architecture key"),
        ("method.options.architecture.d_state", "x.pth", "must be numbers"),
        ("method.options.architecture", {"depths": [4096], "dims": [1024]}, "far larger"),
        ("method.options.architecture.d_state", 3, "do not fit"),
        ("method.options.hac", False, "do not fit"),
        ("preprocessing.size", 10**6, "image size"),
        ("thresholds.amd", 7, "from 0 to 1"),
        ("thresholds.amb", 0.3, "Did you mean 'amd'"),
        ("tasks", [{"name": "amd", "kind": "binary", "classes": ["a"]}], "cannot have"),
        ("tasks", None, "damaged"),
    ],
)
def test_a_description_is_only_data(folder, offline, place, value, message):
    part = description = json.loads((folder / "model.json").read_text())
    *above, key = place.split(".")
    for name in above:
        part = part[name]
    part[key] = value
    (folder / "model.json").write_text(json.dumps(description))
    with pytest.raises(InputError, match=message):
        load_model(folder)


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors"])
def test_a_truncated_or_absent_file(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        load_model(folder)
    (folder / name).unlink()
    with pytest.raises(InputError, match=name):
        load_model(folder)


def test_missing_or_broken_weights(folder):
    weights = load_file(FORMAT_1 / "weights.safetensors")
    save_file(
        {k: v for k, v in weights.items() if "tracked" not in k}, folder / "weights.safetensors"
    )
    with pytest.raises(InputError, match="missing"):
        load_model(folder)
    weights["network.head.bias"] = torch.full([2], torch.nan)
    save_file(weights, folder / "weights.safetensors")
    with pytest.raises(InputError, match="not finite"):
        load_model(folder)


@pytest.fixture
def authors(golden):
    tensors, _ = golden("medmamba_tiny")
    return {
        k.removeprefix("state."): v for k, v in tensors.items() if k.startswith("state.")
    }, tensors


def test_an_imported_checkpoint_gives_the_authors_outputs(authors, tmp_path):
    state, tensors = authors
    torch.save(state, tmp_path / "net.pth")
    assert (
        main(["import", str(tmp_path / "net.pth"), "--out", str(tmp_path), "--classes", *"abcde"])
        == 0
    )
    model = load_model(tmp_path)
    assert model.tasks[0].classes == tuple("abcde") and not model.preparation.crop
    torch.testing.assert_close(model((tensors["input"] + 1) / 2), tensors["logits_f32"].softmax(1))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_other_checkpoints_are_refused(authors, tmp_path):
    state = authors[0]
    cases = {
        "April 2024": state | {"layers.0.blocks.0.finalconv11.weight": torch.ones(1)},
        "missing": {k: v for k, v in state.items() if k != "layers.1.blocks.0.self_attention.Ds"},
        "Unexpected": state | {"norm.weight": torch.ones(1)},
        "not a MedMamba": {"fc.weight": torch.ones(1)},
        "bare state dict": {"model": state},
        "more than tensors": Touch(tmp_path / "ran"),
    }
    for message, content in cases.items():
        torch.save(content, tmp_path / "net.pth")
        with pytest.raises(InputError, match=message):
            import_medmamba(tmp_path / "net.pth", tmp_path / "model")
    torch.save(state, tmp_path / "net.pth")
    with pytest.raises(InputError, match="5 classes"):
        import_medmamba(tmp_path / "net.pth", tmp_path / "model", ["a", "b"])
    assert [path.name for path in tmp_path.iterdir()] == ["net.pth"]
