"""PSScreen's head and losses, against the authors' outputs."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from retina_lib.losses.mmd_kl import known_kl, mmd
from retina_lib.losses.partial_bce import partial_bce, pseudo_labels
from retina_lib.models.decoupling import Classifier, Decoupling, DecouplingHead

assert_close = partial(torch.testing.assert_close, atol=1e-9, rtol=0)


def test_the_head_matches_the_authors(golden):
    g, _ = golden("psscreen_head")
    decoupling, classifier = (
        Decoupling(24, torch.zeros(11, 3), 16).double(),
        Classifier(24, 11).double(),
    )
    decoupling.load_state_dict(
        {
            "text": g["text"],
            "image_projection.weight": g["W1"],
            "text_projection.weight": g["W2"],
            "score.weight": g["v"][None],
        }
    )
    classifier.load_state_dict(
        {
            "hidden.weight": g["hidden_weight"],
            "hidden.bias": g["hidden_bias"],
            "weight": g["class_weight"],
            "bias": g["class_bias"],
        }
    )
    grid = g["feature_map"].requires_grad_()
    features, attention = decoupling(grid)
    logits = classifier(features)
    assert_close(attention, g["attention"])
    assert_close(features, g["disease_features"])
    assert_close(logits, g["logits"])
    assert_close(torch.autograd.grad(logits, grid, g["grad_logits"])[0], g["grad_feature_map"])


def test_the_head_has_the_size_of_the_authors():
    with torch.device("meta"):
        head = DecouplingHead(2048, torch.zeros(11, 300))
    resnet101, collapsed_layers = 42_500_160, 512 * 512 + 512 + 1
    assert (
        sum(p.numel() for p in [*head.parameters(), head.decoupling.text])
        == 46_604_592 - resnet101 - collapsed_layers
    )


def test_the_pool_keeps_an_odd_maps_edge():
    features = torch.randn(2, 4, 7, 5, requires_grad=True)
    reading = DecouplingHead(4, torch.eye(3), 8, 8).eval()(features)
    assert reading.attention.shape == (2, 3, 4, 3)
    assert torch.autograd.grad(reading.logits.sum(), features)[0].all()


@pytest.mark.parametrize(("suffix", "balance"), [("", None), ("_balanced", 0)])
def test_partial_bce_matches_the_authors(golden, suffix, balance):
    g, config = golden("psscreen_losses")
    pseudo = pseudo_labels(g["teacher_logits"], g["labels"], config["tau"])
    assert_close(pseudo, g["pseudo_labels"])
    assert_close(
        partial_bce(g["teacher_logits"], g["labels"], balance=balance), g[f"bce_known{suffix}"]
    )
    assert_close(
        partial_bce(g["student_logits"], pseudo, balance=balance), g[f"bce_pseudo{suffix}"]
    )


def test_mmd_and_kl_match_the_authors(golden):
    g, _ = golden("psscreen_losses")
    for name, loss, keys, atol in [
        ("mmd", mmd, ["mmd.teacher", "mmd.student"], 1e-9),
        ("kl", partial(known_kl, targets=g["labels"]), ["teacher_logits", "student_logits"], 1e-8),
    ]:
        sides = [g[key].requires_grad_() for key in keys]
        value = loss(*sides)
        assert_close(value, g[f"{name}.value"], atol=atol)
        expected = g[f"{name}.grad_teacher"], g[f"{name}.grad_student"]
        assert_close(torch.autograd.grad(value, sides), expected, atol=atol)


@given(
    st.integers(0, 99),
    st.integers(1, 5),
    st.booleans(),
    st.sampled_from([None, 0]),
    st.sampled_from([1, 1e4]),
)
def test_unknown_labels_add_no_gradient(seed, batch, per_image, balance, scale):
    torch.manual_seed(seed)
    teacher, student = (scale * torch.randn(2, batch, 3)).requires_grad_().unbind()
    targets = torch.randint(-1, 2, (batch, 3)).float()
    loss = partial_bce(student, targets, per_image, balance) + known_kl(
        teacher, student, targets, per_image
    )
    for gradient in torch.autograd.grad(loss, [teacher, student]):
        assert loss.isfinite() and gradient.isfinite().all()
        assert not gradient[targets == -1].any()
    assert (pseudo_labels(teacher, targets)[targets != -1] == -1).all()


def test_per_image_averaging_is_equation_3():
    logits, targets = (
        torch.randn(3, 3).double(),
        torch.tensor([[1, 0, 1], [-1, 0, -1], [-1, -1, -1]]).double(),
    )
    bce = F.binary_cross_entropy_with_logits
    expected = (bce(logits[0], targets[0]) + bce(logits[1, 1], targets[1, 1])) / 2
    assert_close(partial_bce(logits, targets, per_image=True), expected)


@pytest.mark.parametrize("batch", [1, 4])
def test_mmd_of_coinciding_points_is_zero(batch):
    teacher = torch.full((batch, 2, 5), 3.0, requires_grad=True)
    value = mmd(teacher, teacher.detach())
    assert value == 0
    assert not torch.autograd.grad(value, teacher)[0].any()


def test_mmd_is_accurate_far_from_the_origin_under_autocast():
    torch.manual_seed(0)
    teacher, student = 1000 + torch.randn(2, 8, 3, 64)
    with torch.autocast("cpu"):
        value = mmd(teacher, student)
    assert_close(value.double(), mmd(teacher.double(), student.double()), atol=1e-5)
