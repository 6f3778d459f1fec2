"""The contract of Student 2's noises, and each rival against a plain version of its definition."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_perturb import centred_spectrum, maps, region
from test_psscreen import HOST_READS, Recorder, batch, build, step
from torch.testing import assert_close

from retina_lib.errors import InputError
from retina_lib.methods.psscreen_v2 import PSScreenV2, V2Options
from retina_lib.perturb.advstyle import AdvStyle
from retina_lib.perturb.aloft import ALOFT
from retina_lib.perturb.caic import CAIC
from retina_lib.perturb.csu import CSU
from retina_lib.perturb.registry import NOISES
from retina_lib.perturb.styleadv import StyleAdv, attack


def statistics(features):
    return torch.stack([features.mean((2, 3)), (features.var((2, 3)) + 1e-6).sqrt()], 1)


def site_for(name, features):
    site = NOISES[name].build(features.shape[1], V2Options())
    if isinstance(site, StyleAdv):
        attack([site], lambda probes: probes[0](features).square().sum())
    return site


@pytest.mark.parametrize("name", NOISES)
def test_the_contract_of_a_site(name):
    for shape in [(1, 3, 16, 16), (2, 3, 1, 1), (3, 3, 11, 20)]:
        for dtype in (torch.float32, torch.bfloat16):
            features = maps(*shape).to(dtype)
            features[:, 0], features[:, 1] = 0, 5  # a dead channel and a flat one
            site = site_for(name, features.requires_grad_())
            with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
                results = torch.stack([site(features) for _ in range(8)])
            slopes = torch.autograd.grad(results.square().sum(), [features, *site.parameters()])
            assert (results.shape[1:], results.dtype) == (shape, dtype)
            assert all(t.isfinite().all() for t in (results, *slopes))
            assert len(features) == 1 or (results != features).any()
            assert site.eval()(features) is features


@pytest.mark.parametrize("name", NOISES)
def test_the_contract_in_student_2(name):
    method, (images, targets), records = build(noise=name), batch(size=(64, 64)), []
    assert ("adversary" in method.groups()) == (name in ("lf-uncert", "advstyle"))
    for labels in (torch.full_like(targets, -1), targets):
        with Recorder() as recorder:
            step(method, images, labels, rate=1e-3)
        records.append(recorder.operations)
    assert records[0] == records[1] and not HOST_READS & set(records[0])
    assert all(module.training for module in method.modules())

    resumed, outputs = build(noise=name, fetch=False), []
    resumed.load_state_dict(method.state_dict())
    for each in (method, resumed):
        torch.manual_seed(3)
        outputs.append(each.objectives(images, targets))
    assert_close(*outputs, atol=0, rtol=0)
    assert outputs[0]["model"].isfinite() and outputs[0]["loss_mmd"] > 1e-5


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("csu", 0.5),
        ("advstyle", 2 / 3),
        ("styleadv", 0.6),
        ("caic", 0.6),
        ("aloft-s", 0.5),
        ("aloft-e", 0.5),
    ],
)
def test_how_often_a_noise_acts(name, rate):
    features = maps(3, 2, 2, 2)
    site = site_for(name, features)
    acted = [not torch.equal(site(features), features) for _ in range(400)]
    assert np.mean(acted) == pytest.approx(rate, abs=0.06)


def test_an_unknown_noise_is_named():
    with pytest.raises(InputError, match="Did you mean 'aloft-"):
        PSScreenV2.parse({"noise": "aloft"})


def test_csu_has_the_batch_covariance_times_the_second_moment_of_its_beta():
    features = maps(100, 1, 1, 1) + maps(100, 3, 4, 4) * (1 + torch.rand(100, 1, 1, 1))
    before = statistics(features)
    moves = torch.cat([CSU(p=1).draw(before) for _ in range(300)])
    second_moment = 0.3 * 1.3 / (0.6 * 1.6)
    for i in range(2):
        expected = second_moment * np.cov(before[:, i].T, ddof=0)
        np.testing.assert_allclose(np.cov(moves[:, i].T), expected, rtol=0.06)


def test_advstyle_is_learned_noise_dsu_or_nothing():
    features, style = maps(300, 2, 4, 4), AdvStyle(2).double()
    style.log_ratio.data.fill_(np.log(0.1))
    before = statistics(features)
    sizes = [
        ((statistics(style(features)) - before) / before.std(0)).std().item() for _ in range(150)
    ]
    counts = [np.isclose(sizes, size, rtol=0.12).sum() for size in (0, 0.1, 1)]
    assert sum(counts) == 150 and min(counts) > 35


@pytest.mark.parametrize("kind", [StyleAdv, CAIC])
def test_an_attack_follows_the_gradient_through_the_earlier_attacks(kind):
    features, weights = maps(2, 8, 3, 3), torch.randn(4, 8, 8, 1, 1).double()

    def network(probes):
        x = features
        for weight, probe in zip(weights, probes, strict=True):
            x = probe(torch.conv2d(x, weight / 3).tanh())
        return x.sin().sum()

    def in_style(x, style):
        (mean, deviation), (new_mean, new_deviation) = (
            s[..., None, None].unbind(1) for s in (statistics(x), style)
        )
        return new_deviation * (x - mean) / deviation + new_mean

    sites, probes = [kind(p=1) for _ in range(4)], [torch.clone] * 4
    attack(sites, network)
    for i, site in enumerate(sites[:3]):
        own = []
        probes[i] = lambda x, own=own: (
            own.append(statistics(x).requires_grad_()) or in_style(x, own[0])
        )
        (slope,) = torch.autograd.grad(network(probes), own)
        strength = (
            (slope.abs() / slope.abs().mean(2, keepdim=True)).clamp(max=3) if kind is CAIC else 1
        )
        options = [
            own[0] + 16 / 255 + size * strength * slope.sign() for size in (0.8, 0.08, 0.008)
        ]
        assert any(torch.allclose(site.style, option, atol=1e-6) for option in options)
        assert not site.style.requires_grad
        probes[i] = lambda x, site=site: in_style(x, site.style)
    assert_close(network(sites), network(probes))


def test_styleadv_draws_each_step_size_as_often():
    torch.manual_seed(0)
    site, sizes = StyleAdv(), Counter()
    for _ in range(300):
        site.aim(torch.zeros(()), torch.ones(()))
        sizes[round(site.style.item() - 16 / 255, 4)] += 1
    assert sizes.keys() == {0.8, 0.08, 0.008} and min(sizes.values()) > 75


def test_aiming_leaves_the_network_as_it_was():
    method = build(noise="styleadv")
    before = {name: value.clone() for name, value in method.state_dict().items()}
    method.aim(*batch(size=(64, 64)))
    assert_close(method.state_dict(), before, atol=0, rtol=0)
    assert all(p.grad is None for p in method.parameters())


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 99))
def test_aloft_s_is_equation_15_with_the_batch_deviation(height, width, percent):
    features, inside = maps(4, 2, height, width), region(height, width, percent)
    torch.manual_seed(1)
    result = ALOFT(percent / 100, p=1)(features)
    torch.manual_seed(1)
    _, z = torch.rand(()), torch.randn(4, 2, 2, dtype=torch.float64).numpy()[..., None]

    spectrum = centred_spectrum(features)
    amplitude, phase = abs(spectrum[..., inside]), np.angle(spectrum[..., inside])
    mu, sigma = amplitude.mean(-1, keepdims=True), np.sqrt(amplitude.var(-1, keepdims=True) + 1e-6)
    beta, gamma = (
        s + 0.9 * np.sqrt(s.var(0, ddof=1) + 1e-6) * z[:, i] for i, s in enumerate((mu, sigma))
    )
    spectrum[..., inside] = (gamma * (amplitude - mu) / sigma + beta) * np.exp(1j * phase)
    np.testing.assert_allclose(centred_spectrum(result), spectrum, atol=1e-8)


def test_aloft_e_moves_each_amplitude_by_its_own_deviation():
    features, inside = maps(3000, 1, 7, 8).cumsum(3), region(7, 8, 50)
    before = centred_spectrum(features)
    change = centred_spectrum(ALOFT(0.5, elementwise=True, p=1)(features)) - before
    assert abs(change[..., ~inside]).max() < 1e-10
    z = (change * abs(before) / before / abs(before).std(0))[:, 0, inside]
    assert abs(z.imag).max() < 1e-8
    mirrored = np.eye(15)[::-1] + np.eye(15) > 0
    np.testing.assert_allclose(np.cov(z.real.T), mirrored, atol=0.09)
