import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import conv2d

from retina_lib.training import winograd as module
from retina_lib.training.devices import computing
from retina_lib.training.winograd import winograd

SIDE, WIDTH = st.integers(1, 11), st.sampled_from([64, 128])


def close(ours, theirs):
    return ours.shape == theirs.shape and (ours - theirs).norm() <= 1e-5 * theirs.norm()


@given(st.integers(1, 3), WIDTH, WIDTH, SIDE, SIDE, st.sampled_from([2, 4]), st.booleans())
def test_it_is_a_convolution(batch, inputs, outputs, height, width, side, channels_last):
    torch.manual_seed(0)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x, weight = (
        torch.randn(shape).contiguous(memory_format=layout).requires_grad_()
        for shape in [(batch, inputs, height, width), (outputs, inputs, 3, 3)]
    )
    ours, theirs = winograd(x, weight, side), conv2d(x.double(), weight.double(), padding=1)
    gradient = torch.randn(theirs.shape)
    assert close(ours, theirs)
    pairs = (torch.autograd.grad(y, (x, weight), gradient.to(y.dtype)) for y in (ours, theirs))
    assert all(map(close, *pairs))


@pytest.mark.parametrize(
    ("changes", "taken"),
    [
        ({}, True),
        ({"bias": False}, True),
        ({"stride": 2}, False),
        ({"padding": 2, "dilation": 2}, False),
        ({"padding_mode": "reflect"}, False),
        ({"groups": 2}, False),
        ({"out_channels": 144}, False),
        ({"kernel_size": (3, 1)}, False),
    ],
)
def test_the_shortcut_is_taken_only_where_it_is_the_same_function(changes, taken, monkeypatch):
    calls = []
    monkeypatch.setattr(module, "winograd", lambda *a: calls.append(a) or winograd(*a))
    usual = {"in_channels": 128, "out_channels": 128, "kernel_size": 3, "padding": 1}
    layer, x = nn.Conv2d(**usual | changes), torch.randn(8, 128, 16, 16)
    with computing(x.device, mixed=False):
        y = layer(x).relu_()
    assert close(y, layer(x).relu()) and bool(calls) == taken
