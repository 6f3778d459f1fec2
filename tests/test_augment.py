import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, stats
from torchvision.transforms import RandomResizedCrop

from retina_lib.data import augment as module
from retina_lib.data.augment import AUGMENTATIONS, augment, crop_boxes, median_blur, shift_hsv
from retina_lib.errors import InputError

every = pytest.mark.parametrize("name", AUGMENTATIONS)
sides = st.integers(1, 40)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@every
@given(batch=st.integers(1, 5), height=sides, width=sides, size=sides)
def test_shape_range_and_seed(name, batch, height, width, size):
    images = torch.rand(batch, height, width, 3).permute(0, 3, 1, 2)
    before = images.clone()
    torch.manual_seed(size)
    views = augment(images, name, size)
    assert views.shape == (batch, 3, size, size) and views.dtype == torch.float32
    assert views.min() >= 0 and views.max() <= 1
    assert torch.equal(images, before)
    torch.manual_seed(size)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(views, augment(images, name, size))


@every
def test_no_value_is_read_and_nothing_is_made_on_the_host(name):
    host_generator = torch.get_rng_state()
    assert augment(torch.empty(4, 3, 28, 28, device="meta"), name, 32).is_meta
    assert torch.equal(host_generator, torch.get_rng_state())


@pytest.mark.gpu
@every
def test_a_recorded_graph_draws_anew(name):
    images = torch.rand(16, 3, 48, 48, device="cuda")
    augment(images, name, 32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        views = augment(images, name, 32)
    graph.replay()
    first = views.clone()
    graph.replay()
    assert torch.equal(first, views) == (name == "none")


@pytest.mark.parametrize("size", [11, 64])
def test_none_is_pillows_bilinear_resize(size):
    images = torch.rand(1, 3, 28, 28)
    expected = Image.fromarray(images[0, 0].numpy()).resize((size, size), Image.BILINEAR)
    assert np.allclose(augment(images, "none", size)[0, 0], expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(28, 28), (20, 200)])
def test_crop_boxes_follow_torchvision(shape):
    images = torch.empty(1, 3, *shape).expand(1500, -1, -1, -1)
    ours = torch.cat(crop_boxes(images), dim=1).flatten(1).numpy()
    theirs = np.array([RandomResizedCrop.get_params(i, (0.08, 1), (3 / 4, 4 / 3)) for i in images])
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > 0.01


def test_flips_are_the_eight_symmetries():
    image = torch.rand(3, 4, 4)
    expected = torch.stack([i.rot90(k, (1, 2)) for i in (image, image.flip(1)) for k in range(4)])
    views = augment(image.expand(200, -1, -1, -1), "flips", 4)
    assert torch.equal(views.unique(dim=0), expected.unique(dim=0))


@pytest.mark.parametrize(("zoom", "degrees"), [(0.8, 0), (1, 30), (1.2, 30)])
def test_geometry_fills_with_black(zoom, degrees):
    numbers = torch.full((8, 1, 1, 1), float(zoom)), torch.full((8, 1, 1, 1), float(degrees))
    lit = module._zoom_flip_rotate(torch.ones(8, 3, 100, 100), 100, *numbers).mean((1, 2, 3))
    overlap_of_two_squares = 2 / (1 + np.sin(np.radians(degrees)) + np.cos(np.radians(degrees)))
    assert np.allclose(lit, min(zoom, 1) ** 2 * overlap_of_two_squares, atol=0.01)


def test_median_is_the_median_of_row_medians():
    pixels = torch.randint(256, (3, 3, 12, 9))
    blurred = median_blur(pixels / 255, torch.tensor([3, 5, 7]).view(3, 1, 1, 1))
    for image, ours, k in zip(pixels.numpy(), blurred, (3, 5, 7), strict=True):
        rows = ndimage.median_filter(image, (1, 1, k), mode="nearest")
        assert np.allclose(255 * ours, ndimage.median_filter(rows, (1, k, 1), mode="nearest"))


@given(*[st.floats(-0.25, 0.25, width=32)] * 3)
def test_hsv_matches_opencv(hue, saturation, value):
    images = torch.rand(1, 3, 8, 8)
    hsv = cv2.cvtColor(images[0].permute(1, 2, 0).numpy(), cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + 360 * hue) % 360
    hsv[..., 1:] = (hsv[..., 1:] + [saturation, value]).clip(0, 1)
    ours = shift_hsv(images, hue, saturation, value)[0].permute(1, 2, 0)
    assert np.allclose(ours, cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), atol=1e-4)


@pytest.mark.parametrize("batch", [1, 4])
def test_each_picture_has_the_stated_chance_and_stays_in_its_place(batch):
    images = torch.arange(1.0, batch + 1).view(-1, 1, 1, 1)
    draws = torch.stack([module._sometimes(torch.neg, images, 0.3) for _ in range(1500)])
    assert (draws.abs() == images).all()
    assert np.allclose((draws < 0).float().mean(0), 0.3, atol=0.04)


def test_a_misspelt_name():
    with pytest.raises(InputError, match="Did you mean 'psscreen'"):
        augment(torch.rand(1, 3, 8, 8), "pscreen", 8)
