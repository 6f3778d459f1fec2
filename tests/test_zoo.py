"""The papers' networks build, and the plug-ins are found or reported."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from retina_lib.data.tasks import DR_GRADE
from retina_lib.errors import InputError, Unavailable
from retina_lib.methods.classifier import Classifier, ClassifierOptions
from retina_lib.models.backbones import Backbone
from retina_lib.models.plugins import PLUGINS, Plugin, create_plugin, fitted_architecture
from retina_lib.models.zoo import NETWORKS


def classifier(name, size=224, **options):
    return Classifier([DR_GRADE], ClassifierOptions(name, **options), size)


@pytest.mark.parametrize("name", sorted(set(NETWORKS.values()) - set(PLUGINS)))
def test_every_network_builds_as_a_classifier(name):
    shallow = {"architecture": {"depth": 1}} if name.startswith("vit") else {}
    with torch.device("meta"):
        head = classifier(name, **shallow).network.get_classifier()
    assert head.weight.shape[0] == 5


@pytest.mark.parametrize(("row", "width"), [("ResNet-101", 2048), ("ConvNeXt V2-T", 768)])
def test_psscreens_convolutional_backbones_have_four_sites(row, width):
    with torch.device("meta"):
        backbone = Backbone(NETWORKS[row], False, 512)
    assert backbone.channels == [width // 8, width // 4, width // 2, width]


def test_an_image_too_small_for_the_network_is_refused():
    with pytest.raises(InputError, match="at least 75 px"):
        classifier("inception_v3", 74)


def stand_in(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(12, num_classes))


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_is_used_only_when_installed(name, monkeypatch):
    plugin = PLUGINS[name]
    monkeypatch.setitem(sys.modules, plugin.module, None)
    with pytest.raises(Unavailable, match=r"not installed.*github\.com"):
        classifier(name)
    module = SimpleNamespace(**{plugin.constructor: stand_in})
    monkeypatch.setitem(sys.modules, plugin.module, module)
    with pytest.raises(Unavailable, match="not the version"):
        classifier(name)
    setattr(module, plugin.mark, nn.Module)
    assert classifier(name)(torch.rand(2, 3, 2, 2)).shape == (2, 5)
    with pytest.raises(Unavailable, match="without pretrained weights"):
        classifier(name, pretrained=True)
    with pytest.raises(InputError, match="cannot be built"):
        classifier(name, architecture={"depth": 1})
    with pytest.raises(InputError, match="declares no stages"):
        Backbone(name, False, 224)


@pytest.mark.skipif(not find_spec("mambavision"), reason="MambaVision is not installed")
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_mambavision_runs_on_our_scan():
    method = classifier("mamba_vision_T", 64)
    method(torch.rand(2, 3, 64, 64))[:, 0].sum().backward()
    decays = [p.grad for name, p in method.named_parameters() if name.endswith("A_log")]
    assert decays and all(grad.isfinite().all() for grad in decays) and decays[0].any()


@pytest.mark.skipif(not find_spec("mambavision"), reason="MambaVision is not installed")
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("side", [32, 64, 75, 224])
def test_mambavisions_fitted_windows_are_its_whole_maps(side):
    name, maps, windows = "mamba_vision_T", [], []
    network = create_plugin(name, False, **fitted_architecture(name, side)).eval()
    for level in network.levels[2:]:
        level.register_forward_pre_hook(lambda _, x: maps.append((1, x[0][0, 0].numel())))
        level.blocks[0].register_forward_pre_hook(lambda _, x: windows.append(x[0].shape[:2]))
    network(torch.rand(1, 3, side, side))
    assert len(maps) == 2 and windows == maps


def test_a_plugin_gets_our_scan_and_nothing_else_does(tmp_path, monkeypatch):
    source = "from mamba_ssm.ops.selective_scan_interface import selective_scan_fn as build\n"
    (tmp_path / "scanning.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(PLUGINS, "scanning", Plugin("scanning", "build", "build", ""))
    monkeypatch.delitem(sys.modules, "mamba_ssm.ops.selective_scan_interface", raising=False)
    ones = torch.ones(1, 1, 4)
    inputs = {"u": ones, "delta": ones, "A": torch.zeros(1, 1), "B": ones, "C": ones}
    sums = create_plugin("scanning", False, **inputs, z=None, return_last_state=None)
    assert sums.flatten().tolist() == [1, 2, 3, 4]
    assert "mamba_ssm.ops.selective_scan_interface" not in sys.modules
