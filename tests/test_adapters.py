"""The contract that every adapter keeps, and what sets each apart."""

from copy import deepcopy

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from retina_lib.data.phantoms import grading_phantoms
from retina_lib.data.tasks import Task
from retina_lib.errors import InputError
from retina_lib.methods.multiheads import MultiHeads
from retina_lib.models.adapters import ADAPTERS, DoRA, FLoRA, LoRADash, SoMA, adapt, merge
from retina_lib.training.config import RunConfig
from retina_lib.training.step import Stepper
from retina_lib.training.trainer import fit
from retina_lib.workflows.export import to_onnx
from retina_lib.workflows.model import Model, load_model, save_model

VIT = {"backbone": "test_vit", "pretrained": False}


def trained(module):
    return {key: p for key, p in module.named_parameters() if p.requires_grad}


@torch.no_grad()
def stirred(module):
    """As if it had been trained for a while."""
    for p in trained(module).values():
        p += 0.1 * torch.randn_like(p)
    for layer in module.modules():
        if isinstance(layer, LoRADash):
            layer.begin_step(0.5)
    return module


def weight(adapter):
    return deepcopy(adapter).merged().weight.detach()


@pytest.mark.parametrize("name", ADAPTERS)
@given(
    rows=st.integers(3, 9), columns=st.integers(3, 9), rank=st.integers(1, 3), bias=st.booleans()
)
def test_starts_at_the_frozen_layer_and_merges_back(name, rows, columns, rank, bias):
    torch.manual_seed(0)
    layer, x = nn.Linear(columns, rows, bias).double(), torch.randn(2, 5, columns).double()
    adapter = ADAPTERS[name](deepcopy(layer), rank)
    assert torch.equal(adapter(x), layer(x)) and torch.equal(weight(adapter), layer.weight)
    changed = stirred(adapter)(x)
    assert not torch.allclose(changed, layer(x))
    merged = adapter.merged()
    assert type(merged) is nn.Linear
    assert_close(merged(x), changed, atol=1e-12, rtol=0)


@pytest.mark.parametrize("name", ADAPTERS)
def test_only_the_last_four_blocks_adapters_learn(name):
    torch.manual_seed(0)
    small = {"img_size": 28, "embed_dim": 12, "depth": 5, "num_heads": 2, "init_values": 1.0}
    plain = timm.create_model("vit_small_patch14_reg4_dinov2", **small).requires_grad_(False)
    adapt(network := deepcopy(plain), name, 2)
    images = torch.rand(2, 3, 28, 28)
    adapted = stirred(network)(images)
    adapted.square().sum().backward()
    assert all(p.grad.any() for p in trained(network).values())
    layers = ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"]
    keys = {f"blocks.{i}.{layer}.weight" for i in range(1, 5) for layer in layers}
    merge(network)
    before, after = plain.state_dict(), network.state_dict()
    assert before.keys() == after.keys()
    assert {key for key in before if not torch.equal(before[key], after[key])} == keys
    assert_close(network(images), adapted)


def test_dora_rows_have_the_learned_length_and_loras_direction():
    adapter = stirred(DoRA(layer := nn.Linear(7, 5), 2))
    down, up, length = trained(adapter).values()
    direction = nn.functional.normalize(layer.weight + up @ down)
    assert_close(weight(adapter), length[:, None] * direction)


def test_flora_begins_with_its_core():
    adapter = FLoRA(nn.Linear(7, 5), 2)
    adapter(torch.randn(3, 7)).square().sum().backward()
    assert [key for key, p in trained(adapter).items() if p.grad.any()] == ["core"]
    change = weight(stirred(adapter)) - adapter.linear.weight
    assert_close(change, adapter.up @ adapter.core @ adapter.down)


def diagonal(*values):
    layer = nn.Linear(len(values), len(values) + 1)
    layer.weight.data = torch.eye(len(values) + 1, len(values)) * torch.tensor(values)
    return layer


def test_soma_owns_the_smallest_singular_components():
    adapter = SoMA(diagonal(5.0, 1, 4, 2, 3), 2)
    assert_close(adapter.up.norm(dim=0), adapter.down.norm(dim=1))
    adapter.up.data.zero_()
    assert_close(weight(adapter), diagonal(5.0, 0, 4, 0, 3).weight)


@pytest.mark.parametrize(("steps", "switch"), [(40_000, 100), (30, 3)])
@torch.no_grad()
def test_lora_dash_fixes_the_directions_that_changed_most_for_their_size(steps, switch):
    adapter = LoRADash(diagonal(10.0, 1, 0.1), 1)
    adapter.up.copy_(torch.tensor([[3.0], [-1], [0.01], [9]]))
    adapter.down.fill_(1)
    adapter.dash.fill_(2)
    lora, addresses = weight(adapter), [b.data_ptr() for b in adapter.buffers()]
    early = deepcopy(adapter.state_dict())
    for _ in range(2):  # the second time, from an earlier checkpoint
        adapter.load_state_dict(early)
        for step in range(switch):
            adapter.begin_step(step / steps)
        assert torch.equal(weight(adapter), lora)
        adapter.begin_step(switch / steps)
        assert_close(weight(adapter) - lora, diagonal(0.0, 2, 0).weight)
        adapter.up[0] = 1000
        adapter.begin_step(0.9)
        assert adapter.right.abs().tolist() == [[0, 1, 0]]
    assert addresses == [b.data_ptr() for b in adapter.buffers()]


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_run_resumes_and_its_model_folder_opens(name, tmp_path, monkeypatch):
    data, options = grading_phantoms(20, 32), VIT | {"adapter": name, "adapter_rank": 2}
    config = RunConfig("multiheads", options, 32, 4, 2, validations=1, select="last")
    whole, _ = fit(config, data, 0, "cpu", label=None)
    take = Stepper.__call__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Stepper, "__call__", lambda s, i, *batch: take(s, i, *batch) if i < 2 else 1 / 0
        )
        fit(config, data, 0, "cpu", tmp_path / "run.pt", None, save_every=0)
    resumed, _ = fit(config, data, 0, "cpu", tmp_path / "run.pt", None)
    assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert all(p.any() for p in trained(whole).values())  # LoRA-Dash's coefficients too
    save_model(model := Model(whole, crop=False), tmp_path / "model")
    again = load_model(tmp_path / "model").probabilities(data.images())
    assert np.array_equal(again, model.probabilities(data.images()))


def test_every_adapter_exports_to_onnx():
    torch.manual_seed(0)
    layers = nn.Sequential(*(kind(nn.Linear(6, 6), 2) for kind in ADAPTERS.values()))
    layers, x = stirred(layers).eval(), torch.randn(3, 4, 6)
    session = onnxruntime.InferenceSession(to_onnx(layers, x[:2]).SerializeToString())
    assert_close(torch.tensor(session.run(None, {"images": x.numpy()})[0]), layers(x))


def test_a_linear_probe_changes_nothing_in_the_backbone():
    options = {"backbone": "test_resnet", "pretrained": False, "frozen": True}
    method = MultiHeads([Task("amd")], MultiHeads.parse(options), 32).train()
    before = deepcopy(method.backbone.state_dict())
    method.objectives(torch.rand(2, 3, 32, 32), torch.ones(2, 1))
    assert list(trained(method)) == ["head.weight", "head.bias"] and method.backbone.normalise
    assert_close(method.backbone.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adapter": "SoMA"}, "Unknown adapter.*soma"),
        ({"adapter": "soma", "adapter_rank": 65}, "from 1 to 64"),
        ({"adapter": "flora", "backbone": "test_resnet"}, "need a vision transformer"),
    ],
)
def test_unusable_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        MultiHeads.parse(VIT | options).build_backbone(32, fetch=False)
