"""The perturbations against the paper's equations, written out with NumPy's FFT."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from retina_lib.errors import InputError
from retina_lib.perturb.dsu import DSU, shift_statistics
from retina_lib.perturb.lf_dropout import LFDropout
from retina_lib.perturb.lf_uncert import LFUncert, restyle
from retina_lib.perturb.spectrum import Window, reach, window_mask

sides = st.integers(1, 19)
percents = st.integers(0, 99)


def maps(*shape):
    torch.manual_seed(0)
    return torch.randn(shape, dtype=torch.float64)


def centred_spectrum(features):
    return np.fft.fftshift(np.fft.fft2(features.detach().numpy(), norm="ortho"), (2, 3))


def region(height, width, percent):
    """Eq. 8, in whole numbers."""
    i, j = np.ogrid[:height, :width]
    return (200 * abs(i - height // 2) <= percent * height) & (
        200 * abs(j - width // 2) <= percent * width
    )


@given(sides, sides, percents)
def test_the_window_is_equation_8(height, width, percent):
    expected = region(height, width, percent)
    assert (np.fft.fftshift(window_mask(height, width, percent / 100).numpy()) == expected).all()
    assert Window(maps(1, 1, height, width), percent / 100).size == expected.sum()


def test_the_window_floor_stops_at_the_map():
    assert [reach(side, 0.2, min_window=5) for side in (1, 2, 3, 4, 7, 64)] == [0, 0, 1, 1, 2, 6]
    assert reach(100, 0.58) == 29
    assert reach(8, 1.0) == 3


@given(sides, sides, percents, st.booleans())
def test_lf_uncert_is_equation_15(height, width, percent, channels_last):
    features, noise = maps(2, 3, height, width), maps(2, 2, 3)
    spectrum, inside = centred_spectrum(features), region(height, width, percent)
    amplitude, phase = abs(spectrum[..., inside]), np.angle(spectrum[..., inside])
    mu = amplitude.mean(-1, keepdims=True)
    sigma = np.sqrt(amplitude.var(-1, keepdims=True) + 1e-6)
    beta, gamma = mu + noise.numpy()[:, 0, :, None], sigma + noise.numpy()[:, 1, :, None]
    spectrum[..., inside] = (gamma * (amplitude - mu) / sigma + beta) * np.exp(1j * phase)

    if channels_last:
        features = features.contiguous(memory_format=torch.channels_last)
    result = restyle(features, Window(features, percent / 100), lambda _: noise)
    np.testing.assert_allclose(centred_spectrum(result), spectrum, atol=1e-9)


@given(sides, sides, percents, st.sampled_from(["dropout", "unpaired", "uncert"]))
def test_frequencies_outside_the_window_are_untouched(height, width, percent, kind):
    features, r = maps(3, 8, height, width), percent / 100
    module = LFUncert(8, r) if kind == "uncert" else LFDropout(0.5, r, paired=kind == "dropout")
    change = abs(centred_spectrum(module(features) - features))
    inside = region(height, width, percent)
    assert change[..., ~inside].max(initial=0) < 1e-12
    assert change[..., inside].max((0, 1)).min() > 1e-6


@pytest.mark.parametrize("paired", [True, False])
def test_lf_dropout_masks_every_bin_at_the_same_rate(paired):
    features, p = maps(40, 100, 9, 12), 0.3
    mask = centred_spectrum(LFDropout(p, 0.5, paired=paired)(features)) / centred_spectrum(features)
    mask = mask[..., region(9, 12, 50)].reshape(4000, -1)
    np.testing.assert_allclose(mask, np.round(mask.real * 2) / 2, atol=1e-8)
    np.testing.assert_allclose(mask.real.mean(0), 1 - p, atol=0.03)
    halved = np.full(35, 0 if paired else 2 * p * (1 - p))
    halved[17] = 0  # the zero frequency is its own mirror image
    np.testing.assert_allclose(np.isclose(mask, 0.5).mean(0), halved, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(mask.real[:, :18].T), np.eye(18), atol=0.07)


def test_gradients_match_finite_differences_unless_the_phase_is_stopped():
    features, noise = maps(2, 2, 5, 6).requires_grad_(), maps(2, 2, 2).requires_grad_()

    def run(features, noise, phase_grad=True):
        return restyle(features, Window(features, 0.5), lambda _: noise, phase_grad)

    assert torch.autograd.gradcheck(run, (features, noise), fast_mode=True)

    spectrum, inside = torch.fft.fft2(features, norm="ortho"), window_mask(5, 6, 0.5)
    amplitude = spectrum[..., inside].abs()
    variance, mean = torch.var_mean(amplitude, -1, correction=0, keepdim=True)
    change = (
        noise[:, 0, :, None] + noise[:, 1, :, None] * (amplitude - mean) / (variance + 1e-6).sqrt()
    )
    delta = torch.zeros_like(spectrum)
    delta[..., inside] = change * spectrum[..., inside].sgn().detach()
    expected = features + torch.fft.ifft2(delta, norm="ortho").real
    upstream = torch.randn_like(features)
    assert_close(
        torch.autograd.grad(run(features, noise, phase_grad=False), (features, noise), upstream),
        torch.autograd.grad(expected, (features, noise), upstream),
    )


@pytest.mark.parametrize(
    "make", [lambda: LFUncert(3), lambda: LFUncert(3, phase_grad=True), LFDropout, lambda: DSU(1)]
)
@pytest.mark.parametrize("shape", [(1, 3, 16, 16), (2, 3, 7, 7), (2, 3, 1, 1), (2, 3, 11, 20)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_awkward_maps_stay_finite(make, shape, dtype):
    features, module = maps(*shape).to(dtype), make()
    features[:, 0], features[:, 1] = 0, 5  # a dead channel and a flat one
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        result = module(features.requires_grad_())
    gradients = torch.autograd.grad(result.square().sum(), [features, *module.parameters()])
    assert (result.shape, result.dtype) == (shape, dtype)
    assert all(t.isfinite().all() for t in (result, *gradients))
    assert module.eval()(features) is features


def test_window_statistics_keep_float32_accuracy_under_autocast():
    features = (20 + maps(4, 3, 32, 32)).bfloat16().contiguous(memory_format=torch.channels_last)
    mixed, exact = LFUncert(3), LFUncert(3).double()
    with torch.autocast("cpu"):
        result = mixed(features)
    exact(features.double())
    assert_close(mixed.spread, exact.spread.float(), rtol=5e-3, atol=0)
    assert result.is_contiguous(memory_format=torch.channels_last)


def test_the_yardstick_is_set_once_and_survives_a_checkpoint():
    features, uncert = maps(5, 3, 12, 12), LFUncert(3).double()
    uncert(features[:1])
    assert not uncert.initialised
    uncert(features)
    amplitude = abs(centred_spectrum(features)[..., region(12, 12, 20)])
    statistics = np.stack([amplitude.mean(-1), np.sqrt(amplitude.var(-1) + 1e-6)])
    expected = np.sqrt(statistics.var(1, ddof=1) + 1e-6)

    resumed = LFUncert(3).double()
    resumed.load_state_dict(uncert.state_dict())
    for module in (uncert, resumed):
        module(100 * features)
        np.testing.assert_allclose(module.spread, expected)


def test_the_noise_has_the_learned_scale_up_to_the_cap():
    uncert = LFUncert(2, max_scale=3)
    with torch.no_grad():
        uncert.log_ratio.copy_(torch.tensor([[0.5, 9], [1, 2]]).log())
        uncert.after_step()
    noise = uncert.draw(4 * maps(20_000, 2, 2).float())
    assert_close(noise.std(0), 4 * torch.tensor([[0.5, 3], [1, 2]]), rtol=0.03, atol=0)
    assert uncert.report()["noise_at_cap"].tolist() == [[False, True], [False, False]]


def test_dsu_matches_the_authors(golden):
    g, _ = golden("psscreen_losses")
    z = torch.stack([g["dsu.noise_mean"], g["dsu.noise_std"]])
    assert_close(shift_statistics(g["dsu.input"], z), g["dsu.output"], atol=1e-9, rtol=0)


def test_dsu_acts_on_half_of_the_batches():
    features = maps(2, 2, 3, 3)
    assert 170 < sum(torch.equal(DSU()(features), features) for _ in range(400)) < 230


@pytest.mark.parametrize(
    "call", [lambda: reach(8, 3), lambda: LFDropout(p=20), lambda: LFUncert(3, max_scale=0)]
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(InputError, match="but it is"):
        call()
