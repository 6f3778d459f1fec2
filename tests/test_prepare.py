import itertools
import json
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from retina_lib.data.crop import field_of_view
from retina_lib.data.drawing import fundus
from retina_lib.data.images import find_images, read_image
from retina_lib.data.prepare import Preparation, prepare, prepare_many, threaded
from retina_lib.errors import InputError

margins = st.tuples(st.integers(0, 150), st.integers(0, 150))


def plain(image, size):
    """Crop at full resolution, pad and resize."""
    left, top, right, bottom = field_of_view(image)
    side = max(right - left, bottom - top)
    square = Image.new("RGB", (side, side))
    corner = (side - right + left + 1) // 2, (side - bottom + top + 1) // 2
    square.paste(Image.fromarray(image[top:bottom, left:right]), corner)
    return np.array(square.resize((size, size), Image.BILINEAR)).astype(float)


@given(st.integers(0, 5), margins, margins, st.sampled_from([1, 3, 8]), st.integers(0, 6))
def test_the_box_is_the_fields(camera, rows, columns, dimming, surround):
    image = np.pad(fundus(0, 96, camera).image, [rows, columns, (0, 0)])
    ys, xs = np.nonzero(image[..., 0] > 20)
    box = field_of_view(image // dimming + surround)
    assert np.allclose(box, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1)


@pytest.mark.parametrize("dimming", [1, 8])
def test_a_borderless_picture_is_kept_whole(dimming):
    assert field_of_view(fundus(0, 200).image[50:150, 40:160] // dimming) == (0, 0, 120, 100)


def test_no_crop_to_a_reflection_or_a_strip():
    black = np.zeros((100, 120, 3), np.uint8)
    spot, strip = black.copy(), black.copy()
    spot[40:46, 40:46] = strip[40:70] = 255
    assert {field_of_view(image) for image in (black, spot, strip)} == {(0, 0, 120, 100)}


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_wide_margins_change_nothing(tmp_path, suffix):
    retina = fundus(0, 400, camera=1).image
    Image.fromarray(retina).save(tmp_path / f"tight.{suffix}", quality=95)
    wide = np.pad(retina, [(611, 590), (703, 500), (0, 0)])
    Image.fromarray(wide).save(tmp_path / f"wide.{suffix}", quality=95)
    a, b = (prepare(path, Preparation(224)).astype(float) for path in find_images(tmp_path))
    assert np.abs(a - b).mean() <= (0 if suffix == "png" else 1.5)
    assert np.abs(a - plain(retina, 224)).mean() < 1.5


def test_real_photographs_match_the_full_resolution_pipeline(real_data):
    paths = list(find_images(real_data / "fundus" / "originals"))
    assert len(paths) == 16
    for path, outcome in zip(paths, prepare_many(paths, Preparation(224)), strict=True):
        assert np.abs(outcome.pixels - plain(read_image(path), 224)).mean() < 1.5, path.name
        lit = outcome.pixels.max(axis=2) > 8
        assert max(lit.any(axis).sum() for axis in (0, 1)) >= 222 and lit.mean() > 0.65, path.name


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 64), st.booleans())
def test_any_shape_becomes_a_square(tmp_path_factory, width, height, size, crop):
    path = tmp_path_factory.getbasetemp() / "shape.png"
    Image.new("RGB", (width, height), (200, 100, 50)).save(path)
    pixels = prepare(path, Preparation(size, crop), allow_blank=True)
    assert pixels.shape == (size, size, 3) and pixels.dtype == np.uint8
    assert crop or (pixels == (200, 100, 50)).all()


@pytest.mark.parametrize("crop", [True, False])
def test_a_status_for_every_file_and_frame(tmp_path, crop):
    retina = fundus(0, 128).image
    noise = np.random.default_rng(0).integers(0, 5, (200, 300, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.jpg")
    Image.new("RGB", (90, 60), "white").save(tmp_path / "b.png")
    Image.fromarray(retina // 16).save(tmp_path / "c.jpg")
    (tmp_path / "d.jpg").write_bytes((tmp_path / "c.jpg").read_bytes()[:-50])
    (tmp_path / "e.png").write_text("no")
    second = [Image.new("RGB", (128, 128))]
    Image.fromarray(retina).save(tmp_path / "f.tif", save_all=True, append_images=second)
    outcomes = list(prepare_many(find_images(tmp_path), Preparation(32, crop)))
    expected = ["blank", "blank", "ok", "truncated", "unreadable", "ok", "blank"]
    assert [outcome.status for outcome in outcomes] == expected
    assert all((o.pixels is None) == bool(o.reason) == (o.status != "ok") for o in outcomes)
    assert outcomes[-1].name == f"{tmp_path}/f.tif#2"


def test_threads_keep_order_and_read_little_ahead():
    jobs = itertools.count()
    assert list(itertools.islice(threaded(str, jobs), 100)) == list(map(str, range(100)))
    assert next(jobs) <= 100 + 64


def test_preparation_is_json_and_checked():
    preparation = Preparation(64, crop=False)
    assert Preparation(**json.loads(json.dumps(asdict(preparation)))) == preparation
    for size in (0, 5000, 22.4):
        with pytest.raises(InputError, match="image size"):
            Preparation(size)
