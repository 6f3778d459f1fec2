import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retina_lib import selective_scan
from retina_lib.errors import InputError
from retina_lib.scan import operator
from retina_lib.scan.operator import scan

NAMES = ["u", "delta", "A", "B", "C", "D", "delta_bias"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def draw(batch, length, channels, states, scans=4, shared=True, seed=0):
    torch.manual_seed(seed)
    return [
        torch.randn(batch, length, 1 if shared else scans, channels),
        torch.randn(batch, length, scans, channels) - 1,
        -torch.randn(scans, channels, states).exp(),
        torch.randn(batch, length, scans, 2, states),
        torch.randn(scans, channels),
        torch.randn(scans, channels),
    ]


def run(inputs, device="cpu", function=scan, **options):
    leaves = [t.to(device, copy=True).requires_grad_() for t in inputs]
    y = function(*leaves, **options)
    gy = torch.arange(y.numel()).sin().bfloat16().view(y.shape).to(y)
    return [t.detach().cpu() for t in (y, *torch.autograd.grad(y, leaves, gy))]


def check(inputs, device, tolerance=1e-5, **options):
    exact = run([t.double() for t in inputs], **options)
    for name, got, wanted in zip(
        ["y", *["x", "delta", "A", "bc", "skip", "bias"]],
        run(inputs, device, **options),
        exact,
        strict=True,
    ):
        assert (got - wanted).norm() <= tolerance * (wanted.norm() + 1), name


@pytest.mark.parametrize("name", ["scan_a", "scan_b"])
def test_matches_the_authors_scan(golden, backend, name):
    data, _ = golden(name)
    leaves = [data[key].to(backend, torch.float32).requires_grad_() for key in NAMES]
    y = selective_scan(*leaves, delta_softplus=True)
    gradients = torch.autograd.grad(y, leaves, data["grad_y"].to(y))
    for key, got in zip(["y", *(f"grad_{n}" for n in NAMES)], [y, *gradients], strict=True):
        torch.testing.assert_close(got.double().cpu(), data[key], atol=1e-4, rtol=0, msg=key)


@pytest.mark.parametrize("name", ["scan_a", "scan_b"])
def test_matches_the_authors_scan_in_float64(golden, name):
    data, _ = golden(name)
    leaves = [data[key].requires_grad_() for key in NAMES]
    y = selective_scan(*leaves, delta_softplus=True)
    got = [y, *torch.autograd.grad(y, leaves, data["grad_y"])]
    torch.testing.assert_close(
        got, [data["y"], *(data[f"grad_{n}"] for n in NAMES)], atol=1e-9, rtol=0
    )


@pytest.mark.parametrize(
    ("rows", "width", "channels", "states"), [(1, 1, 1, 1), (3, 5, 35, 5), (1, 9, 2, 3)]
)
def test_four_directions_at_awkward_sizes(backend, rows, width, channels, states):
    check(draw(1, rows * width, channels, states), backend, width=width)


@given(
    st.integers(1, 3),
    st.integers(1, 9),
    st.integers(1, 9),
    st.integers(1, 210),
    st.integers(1, 20),
    st.booleans(),
    st.booleans(),
)
def test_any_shape_on_the_cpu(batch, rows, width, channels, states, crossed, shared):
    inputs = draw(batch, rows * width, channels, states, 4 if crossed else 3, shared)
    check(inputs, "cpu", width=width if crossed else 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(2, 28 * 14, 192, 16), (3, 14, 100, 33)])
def test_large_shapes(device, shape):
    check(draw(*shape), device, width=14)


def test_without_softplus_steps_and_rates_take_either_sign(backend):
    inputs = draw(1, 11, 3, 4, scans=1)
    inputs[1], inputs[2], inputs[5] = inputs[1] * 0.2, torch.randn(1, 3, 4), inputs[5] * 0.1
    check(inputs, backend, softplus=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_accumulates_in_float32(backend, dtype):
    inputs = [t.to(dtype) if t.ndim > 3 else t for t in draw(1, 6, 3, 4)]
    assert [t.dtype for t in run(inputs, backend, width=3)[1:]] == [t.dtype for t in inputs]
    check(inputs, backend, 0.02, width=3)
    ones = torch.ones(1, 1, 300, dtype=dtype, device=backend)
    u = torch.cat(
        [ones[..., :1] * 2048, ones[..., 1:] * 0.75], 2
    )  # too small to register beside 2048
    total = selective_scan(u, ones, torch.zeros(1, 1, device=backend), ones, ones)[0, 0, -1]
    assert total.dtype == dtype and total == 2272


@pytest.mark.parametrize("step", [-200.0, -20.0, 30.0, 1e4])
@pytest.mark.parametrize("device", DEVICES)
def test_a_long_scan_with_extreme_steps(device, step):
    inputs = draw(1, 3136, 4, 16)
    inputs[1][:, ::3] = step
    assert all(t.isfinite().all() for t in run(inputs, device, width=56))
    exact = scan(*(t.double() for t in inputs), width=56)
    assert (
        scan(*(t.to(device) for t in inputs), width=56).cpu() - exact
    ).norm() < 1e-5 * exact.norm()


def test_extreme_steps_on_every_back_end(backend):
    inputs = draw(1, 20, 4, 4, scans=1)
    inputs[1][0, :, 0] += torch.tensor([-200.0, -20, 30, 1e4])
    check(inputs, backend, 1e-4)


@pytest.mark.parametrize("position", range(6))
def test_a_nan_is_not_swallowed(backend, position):
    inputs = draw(1, 2, 1, 1, scans=1)
    inputs[position].view(-1)[0] = torch.nan
    assert scan(*(t.to(backend) for t in inputs)).isnan().any()


@pytest.mark.parametrize("device", DEVICES)
def test_the_result_repeats_bit_for_bit_with_any_thread_count(device, set_threads):
    inputs = draw(1, 100, 200, 16)
    first = run(inputs, device, width=10)
    set_threads(1)
    torch.testing.assert_close(run(inputs, device, width=10), first, atol=0, rtol=0)
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_as_one_graph(device):
    inputs = draw(2, 12, 20, 16)
    compiled = torch.compile(
        scan, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    torch.testing.assert_close(run(inputs, device, compiled, width=4), run(inputs, device, width=4))
    leaves = [t.to(device).requires_grad_() for t in draw(2, 12, 32, 16)]
    torch.library.opcheck(operator._scan, (*leaves, 4, True, True))


def test_most_states_are_not_kept(backend):
    inputs, kept = [t.to(backend).requires_grad_() for t in draw(1, 130, 16, 16, scans=1)], []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    ):
        scan(*inputs)
    assert sum(kept) < 130 * 16 * 16


def test_empty_and_strided_inputs():
    assert scan(*draw(0, 4, 3, 2)).shape == (0, 4, 1, 3)
    inputs = draw(2, 6, 32, 4)
    strided = [t.mT.contiguous().mT for t in inputs]
    assert torch.equal(scan(*strided, width=3), scan(*inputs, width=3))


def test_wrong_shapes_are_named():
    inputs = draw(1, 6, 3, 2)
    with pytest.raises(InputError, match="whole rows"):
        scan(*inputs, width=4)
    with pytest.raises(InputError, match="whole rows"):
        scan(*inputs, width=-3)
    with pytest.raises(InputError, match=r"bc of shape \(1, 6, 4, 2, 2\)"):
        scan(*inputs[:3], inputs[3][:, :5], *inputs[4:])
    u = torch.ones(1, 6, 5)
    with pytest.raises(InputError, match="groups dividing channels"):
        selective_scan(u, u, torch.ones(6, 2), torch.ones(1, 4, 2, 5), torch.ones(1, 4, 2, 5))


@pytest.mark.skipif("cuda" not in operator.KERNELS, reason="needs Triton")
def test_the_gpu_kernels_compile_for_hopper():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.stdout.count("compiled") == 3, done.stderr
