"""A CPU's shortcuts and its bfloat16 give the plain answers."""

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

from retina_lib.training import shortcuts
from retina_lib.training.devices import computing, has_bfloat16
from retina_lib.training.shortcuts import Shortcuts

CPU = torch.device("cpu")


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(300, 256), (3, 100, 256), (2, 10, 15, 256), (256,)])
def test_a_linear_layer_agrees_and_keeps_its_gradients(shape, bias, monkeypatch):
    monkeypatch.setattr(shortcuts, "_MKL_LAGS", True)
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 512, bias), torch.randn(shape[::-1])
    x = x.permute(*range(x.ndim)[::-1])
    with Shortcuts():
        assert layer(x).requires_grad
        with torch.no_grad():
            y = layer(x)
    torch.testing.assert_close(y, layer(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"dropout_p": 0.0}, {"is_causal": True}, {"scale": 1.0}, {"attn_mask": torch.eye(20) > 0}],
)
def test_attention_and_its_gradients_agree_with_float32(options):
    torch.manual_seed(0)
    exact = torch.randn(3, 2, 4, 20, 16).bfloat16().float().requires_grad_()
    rough = exact.detach().bfloat16().requires_grad_()
    with Shortcuts():
        y = F.scaled_dot_product_attention(*rough, **options)
    wanted = F.scaled_dot_product_attention(*exact, **options)
    (y.square().sum() + wanted.square().sum()).backward()
    for ours, theirs in [(y, wanted), (rough.grad, exact.grad)]:
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (4, 4), (7, 8)])
def test_a_convolution_over_a_tiny_map_agrees_with_float32(size, stride):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(192, 40, 3, stride, 1), torch.randn(2, 192, *size, requires_grad=True)
    with torch.autocast("cpu"), Shortcuts():
        y = layer(x)
    results = [
        (z, *torch.autograd.grad(z.square().sum(), [x, *layer.parameters()])) for z in (y, layer(x))
    ]
    for ours, theirs in zip(*results, strict=True):
        assert ours.shape == theirs.shape and (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("name", ["test_vit", "resnet18"])
@pytest.mark.parametrize("mixed", [True, False])
def test_a_network_computes_in_bfloat16_only_if_asked_and_able(name, mixed):
    torch.manual_seed(0)
    network, x = timm.create_model(name).eval(), torch.rand(2, 3, 160, 160)
    with torch.no_grad():
        with computing(CPU, mixed):
            y = network(x)
        wanted = network(x)
    reduced = mixed and has_bfloat16(CPU)
    assert y.dtype == (torch.bfloat16 if reduced else torch.float32)
    assert (y - wanted).norm() < (0.03 if reduced else 1e-4) * wanted.norm()
