import json
import math
from pathlib import Path

import pytest
import timm
import torch

from retina_lib import MedMamba
from retina_lib.errors import InputError
from retina_lib.losses.evidential import EvidentialLoss, EvidentialOptions
from retina_lib.models.clear import ClearMamba
from retina_lib.models.rap import opinion, to_evidence
from retina_lib.models.vmamba import VMamba

GOLDEN = Path(__file__).parent / "golden"
SIZES = {"t": "medmamba_tiny", "s": "medmamba_small", "b": "medmamba_base"}


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def close(got, wanted, tolerance, relative=0.0):
    torch.testing.assert_close(
        got.detach().cpu().double(), wanted.double(), atol=tolerance, rtol=relative
    )


def restored(model, data, device):
    model.load_state_dict(
        {k.removeprefix("state."): v for k, v in data.items() if k.startswith("state.")}
    )
    return model.to(device).eval(), data["input"].to(device, torch.get_default_dtype())


def check_gradients(model, data, tolerance):
    wanted = {k.removeprefix("grad."): v for k, v in data.items() if k.startswith("grad.")}
    assert wanted
    for key, gradient in wanted.items():
        close(model.get_parameter(key).grad, gradient, tolerance)


def check_medmamba(golden, device, tolerance):
    data, config = golden("medmamba_tiny")
    model, images = restored(MedMamba(**config, drop_path_rate=0), data, device)
    logits = model(images)
    close(logits, data["logits"], tolerance)
    torch.nn.functional.cross_entropy(logits, data["target"].to(device)).backward()
    check_gradients(model, data, tolerance)
    return model, images, data


def check_clear(golden, device, tolerance):
    data, config = golden("clear_tiny")
    backbone = MedMamba(*(config.pop(key) for key in ("depths", "dims", "d_state")))
    model, images = restored(ClearMamba(backbone, **config), data, device)
    evidence, truth = to_evidence(model(images)), torch.eye(7)[data["target"]].to(device)
    close(evidence, data["evidence"], tolerance)
    terms = EvidentialLoss(EvidentialOptions("fixed")).to(device)(evidence, truth)
    close(terms["loss"] + 0.005 * math.lgamma(7), data["loss_fixed"], tolerance)
    terms["loss"].backward()
    check_gradients(model, data, tolerance)
    return model, images, data


@pytest.mark.parametrize("check", [check_medmamba, check_clear])
def test_matches_the_authors_on_every_back_end(golden, backend, check, request, slow):
    slow("triton" in request.node.name and backend == "cpu")
    check(golden, backend, 1e-4)


def test_medmamba_matches_the_authors_in_float64(golden, float64):
    model, images, data = check_medmamba(golden, "cpu", 1e-9)
    x = model.patch_embed(images)
    close(x, data["patch_embed"], 1e-6, 1e-6)
    block = model.layers[0].blocks[0]
    close(block.self_attention(block.ln_1(x[..., 5:])), data["first_ss2d"], 1e-6, 1e-6)
    for i, stage in enumerate(model.layers):
        close(x := stage(x), data[f"stage{i}"], 1e-6, 1e-6)
    close(model.train()(images), data["logits_train_mode"], 1e-9)


def test_clear_matches_the_authors_in_float64(golden, float64):
    model, images, data = check_clear(golden, "cpu", 1e-9)
    stem = model.patch_embed(images)
    close(model.raw_image_hyper_ad(stem, (16, 16)).permute(0, 3, 1, 2), data["hac_map"], 1e-6, 1e-6)
    close(model.hyper_projection(model.raw_image_hyper_ad(stem, (2, 2))), data["film"], 1e-6, 1e-6)


@pytest.mark.parametrize("classes", [43, 5])
def test_sixty_adaptive_steps_match_the_authors(golden, float64, classes):
    data = {
        k.partition(".")[2]: v
        for k, v in golden("evidential")[0].items()
        if k.startswith(f"k{classes}.")
    }
    evidence, truth, offset = (
        data["evidence"].double(),
        torch.eye(classes)[data["target"]],
        math.lgamma(classes),
    )
    loss = EvidentialLoss(EvidentialOptions())
    for step in range(60):
        terms = loss.train()(evidence[step], truth[step])
        close(terms["kl_weight"], data["lambda"][step], 1e-9)
        close(terms["data_term"], data["data_term"][step], 1e-9)
        close(terms["kl"] + offset, data["kl_authors"][step], 1e-8)
        close(terms["loss"] + terms["kl_weight"] * offset, data["loss"][step], 1e-9)
        loss.eval()(evidence[0], truth[1])  # validation must leave λ alone
    close(opinion(evidence).entropy, data["entropy"], 1e-6)
    first = evidence[0].requires_grad_()
    EvidentialLoss(EvidentialOptions("fixed"))(first, truth[0])["loss"].backward()
    close(first.grad, data["grad_evidence0_fixed"], 1e-9)


def test_the_timetables_of_lambda():
    linear, ema, running = (
        EvidentialLoss(EvidentialOptions("linear")),
        EvidentialLoss(EvidentialOptions("ema")),
        0,
    )
    for epoch in range(13):
        linear.set_epoch(epoch)
        ema.set_epoch(epoch)
        running = 0.9 * running + 0.1 * 0.01
        assert [linear.weight, ema.weight] == pytest.approx([0.001 * min(epoch, 10), running])


def test_the_other_forms_of_the_loss():
    evidence, truth = torch.tensor([[99.0, 0, 0]]), torch.eye(3)[:1]
    terms = EvidentialLoss(EvidentialOptions(kl_target="misleading", data_term="nll"))(
        evidence, truth
    )
    assert [terms["kl"], terms["data_term"]] == pytest.approx([0, -math.log(100 / 102)], abs=1e-6)
    evidence, truth = torch.ones(1, 43), torch.eye(43)[:1]
    weights = [
        EvidentialLoss(EvidentialOptions(kl_scale=0.1, adaptive_offset=on))(evidence, truth)[
            "kl_weight"
        ]
        for on in (True, False)
    ]
    assert weights[0] < weights[1]


def shapes(model):
    return {key: list(value.shape) for key, value in model.state_dict().items()}


def test_every_size_has_the_authors_keys_and_shapes():
    backbones = json.loads((GOLDEN / "medmamba_shapes.json").read_text())
    with torch.device("meta"):
        for name, entry in backbones.items():
            assert shapes(timm.create_model(SIZES[name[-1]], num_classes=43)) == entry["shapes"]
        for name, entry in json.loads((GOLDEN / "clear_shapes.json").read_text()).items():
            config = entry["config"]
            model = ClearMamba(MedMamba(config.pop("depths"), config.pop("dims")), **config)
            body = {
                k: v
                for k, v in backbones[f"medmamba_{name[6]}"]["shapes"].items()
                if not k.startswith("head")
            }
            assert shapes(model) == body | entry["shapes"]
            assert sum(p.numel() for p in model.parameters()) == entry["parameters"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-9)])
def test_vmamba_matches_the_authors(golden, dtype, tolerance):
    data, config = golden("vmamba_tiny")
    model, images = restored(VMamba(**config), data, "cpu")
    close(model.to(dtype)(images.to(dtype)), data["logits"], tolerance)


def test_vmamba_has_the_authors_keys_and_shapes():
    entry = json.loads((GOLDEN / "vmamba_shapes.json").read_text())["vmamba_t_s1l8"]
    with torch.device("meta"):
        model = timm.create_model("vmamba_tiny")
    assert shapes(model) == entry["shapes"]
    assert sum(p.numel() for p in model.parameters()) == entry["parameters"]


def test_vmamba_reads_the_layout_of_the_authors_files(tmp_path):
    narrow = {"depths": [1] * 4, "dims": [8, 16, 32, 64]}
    source, images = VMamba(**narrow).eval(), torch.rand(2, 3, 45, 77)
    saved = {
        key: value[..., None, None] if key.endswith(("proj.weight", "fc1.weight")) else value
        for key, value in source.state_dict().items()
    }
    torch.save({"model": saved}, tmp_path / "vmamba.pth")
    local = {"file": str(tmp_path / "vmamba.pth"), "url": ""}
    loaded = timm.create_model(
        "vmamba_tiny", pretrained=True, num_classes=0, pretrained_cfg_overlay=local, **narrow
    )
    close(source.classifier.head(loaded.eval()(images)), source(images).detach(), 1e-6)
    maps = timm.create_model("vmamba_tiny", features_only=True, **narrow)(images)
    assert [m.shape[1:] for m in maps] == [(12, 20, 8), (6, 10, 16), (3, 5, 32), (2, 3, 64)]


def test_start_values():
    torch.manual_seed(0)
    model = ClearMamba(MedMamba([1, 1], [96, 192]), 5)
    layer = model.layers[1].blocks[0].self_attention
    steps = torch.nn.functional.softplus(layer.dt_projs_bias)
    assert 0.00099 < steps.min() < 0.0012 and 0.09 < steps.max() < 0.1001
    torch.testing.assert_close(layer.A_logs[7].exp(), torch.arange(1.0, 17))
    assert layer.x_proj_weight.abs().max().item() == pytest.approx(192**-0.5, rel=0.01)
    for linear in (layer.in_proj, model.hyper_projection[0], model.head.proj_pc[0]):
        assert linear.weight.std().item() == pytest.approx(0.02, rel=0.05)


def test_odd_and_small_images_and_timm_features():
    narrow = {"depths": [1] * 4, "dims": [8, 16, 32, 64]}
    assert ClearMamba(MedMamba(**narrow), 3)(torch.rand(2, 3, 45, 77)).shape == (2, 3)
    maps = timm.create_model("medmamba_tiny", features_only=True, **narrow)(
        torch.rand(2, 3, 64, 64)
    )
    assert [m.shape[1:] for m in maps] == [(16, 16, 8), (8, 8, 16), (4, 4, 32), (2, 2, 64)]
    with pytest.raises(InputError, match="at least 32 px"):
        MedMamba(**narrow)(torch.rand(1, 3, 28, 28))


def test_the_gate_starts_nearly_shut():
    torch.manual_seed(0)
    images, backbone = torch.rand(4, 3, 32, 32), MedMamba([1, 1], [16, 32]).eval()
    features = backbone.forward_head(backbone.forward_features(images), pre_logits=True)
    for gated in (True, False):
        model = ClearMamba(backbone, 5, gated=gated, linear_head=True).eval()
        change = (model(images) - model.head(features)).norm() / model.head(features).norm()
        assert (change < 0.1) == gated
