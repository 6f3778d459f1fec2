import pytest
import timm
import torch
from torch.testing import assert_close

from retina_lib.errors import InputError, Unavailable
from retina_lib.models.backbones import Backbone, create_network
from retina_lib.models.vmamba import VMamba

SMALL = {
    "test_resnet": {},
    "test_convnext": {},
    "test_efficientnet": {},
    "mobilenetv3_small_050": {},
    "swin_tiny_patch4_window7_224": {
        "embed_dim": 8,
        "depths": (1, 1, 1, 1),
        "num_heads": (1, 1, 1, 1),
    },
    "vit_small_patch14_reg4_dinov2": {
        "embed_dim": 12,
        "depth": 8,
        "num_heads": 2,
        "init_values": 1.0,
    },
    "medmamba_tiny": {"dims": (8, 16, 32, 64), "depths": (1, 1, 1, 1)},
    "vmamba_tiny": {"dims": (8, 16, 32, 64), "depths": (1, 1, 1, 1)},
}


@pytest.fixture(scope="module", params=SMALL)
def backbone(request):
    create = timm.create_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            timm, "create_model", lambda name, **kwargs: create(name, **kwargs, **SMALL[name])
        )
        torch.manual_seed(0)
        return Backbone(request.param, pretrained=False, image_size=64).eval()


def channels_first(network, x):
    if x.ndim == 3:
        return x[:, 5:].reshape(2, 4, 4, -1).permute(0, 3, 1, 2)
    return x.permute(0, 3, 1, 2) if getattr(network, "output_fmt", "") == "NHWC" else x


def last_map(network, images):
    x = network.forward_features(images)
    x = network.classifier.norm(x) if isinstance(network, VMamba) else x
    return channels_first(
        network, network.head.norm(x) if isinstance(network, timm.models.ConvNeXt) else x
    )


@torch.no_grad()
def test_the_chain_equals_the_network_with_hooks_on_its_stages(backbone):
    images, network = torch.rand(2, 3, 64, 64), backbone.network
    assert_close(backbone(images), last_map(network, images))
    assert (len(backbone.sites), backbone(images).shape[1]) == (4, backbone.width)

    def noise(channels):
        gain = 1 + torch.rand(channels, 1, 1)
        return lambda x: x * gain + torch.arange(x.shape[3])

    def in_place(perturbation):
        def hook(module, inputs, output):
            view = channels_first(network, output)
            view.copy_(perturbation(view))

        return hook

    perturbations = [noise(channels) for channels in backbone.channels]
    first = backbone.start(images)
    kept = first.clone()
    result = backbone.finish(first, perturbations)
    hooks = [
        network.get_submodule(site).register_forward_hook(in_place(perturbation))
        for site, perturbation in zip(backbone.sites, perturbations, strict=True)
    ]
    expected = last_map(network, images)
    for hook in hooks:
        hook.remove()
    assert_close(result, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(first, kept)


def test_sites():
    assert Backbone("test_vit", False, 32, stem_sites=True).sites == [
        f"blocks.{i}" for i in (1, 2, 4, 5)
    ]
    resnet = Backbone("resnet18", False, 64, output_stride=16, stem_sites=True)
    assert resnet.channels == [64, 64, 64, 128, 256, 512]
    assert resnet.network.training and resnet.network.bn1.num_batches_tracked == 0
    assert resnet(torch.rand(1, 3, 64, 96)).shape == (1, 512, 4, 6)


def test_normalise_uses_the_networks_own_statistics():
    backbone, images = (
        Backbone("test_resnet", False, 32, normalise=True).eval(),
        torch.rand(1, 3, 32, 32),
    )
    assert_close(backbone(images), backbone.network.forward_features((images - 0.5) / 0.5))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("resnet1o1", {}, "Did you mean 'resnet101'"),
        ("resnet18.nothing", {}, "nothing"),
        ("test_vit", {"output_stride": 16}, "output_stride"),
        ("test_resnet", {"output_stride": 5}, "output_stride"),
        ("test_vit", {"image_size": 8}, "8 px"),
        ("eva02_tiny_patch14_224", {}, "not a plain chain"),
    ],
)
def test_unusable_backbones_are_refused(name, arguments, message):
    with pytest.raises(InputError, match=message):
        Backbone(name, **{"pretrained": False, "image_size": 28} | arguments)


def test_missing_weights_are_never_replaced(monkeypatch, tmp_path):
    with pytest.raises(Unavailable, match="no pretrained weights"):
        create_network("medmamba_tiny", True, 64)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(Unavailable, match="could not be fetched"):
        create_network("test_resnet", True, 64, cache_dir=tmp_path)
