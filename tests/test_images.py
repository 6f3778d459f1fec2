import pickle
import struct
import zlib

import cv2
import numpy as np
import pydicom
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom.data import get_testdata_file

from retina_lib.data import images
from retina_lib.data.drawing import fundus
from retina_lib.data.images import find_images, frame_names, read_frames, read_image
from retina_lib.errors import BadImage, InputError

RGB = np.ascontiguousarray(fundus(0, 64).image[8:56])
GREY = RGB[..., 0]
RAMP = np.linspace(0, 1, 48 * 64).reshape(48, 64)


def gap(a, b):
    assert a.shape == b.shape and a.dtype == np.uint8
    return np.abs(a.astype(float) - b).mean()


def three(grey):
    return np.stack([grey] * 3, axis=-1)


def write_dicom(path, values, photometric, bits=8, syntax=None, **tags):
    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    data.set_pixel_data(values, photometric, bits)
    data.file_meta.TransferSyntaxUID = syntax or data.file_meta.TransferSyntaxUID
    data.update(tags)
    data.save_as(path, enforce_file_format=True)
    return path


def status(path):
    with pytest.raises(BadImage) as caught:
        read_image(path)
    assert str(path) in str(pickle.loads(pickle.dumps(caught.value)))
    return caught.value.status


@pytest.mark.parametrize("suffix", ["png", "tif", "dcm"])
@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("colour", [False, True])
def test_deep_files_keep_their_gradation(tmp_path, suffix, bits, colour):
    shades = np.stack([RAMP, 1 - RAMP, RAMP / 2], axis=-1) if colour else RAMP
    values, path = (shades * (2**bits - 1)).astype(np.uint16), tmp_path / f"deep.{suffix}"
    if suffix == "dcm":
        write_dicom(path, values, "RGB" if colour else "MONOCHROME2", 16)
    else:
        cv2.imwrite(path, values[..., ::-1] if colour else values)
    assert gap(read_image(path), 255 * (shades if colour else three(shades))) < 0.5


@pytest.mark.parametrize(
    "values",
    [RAMP.astype("f4"), (RAMP * 900 - 300).astype("i2"), (RAMP * 65535).astype(">u2")],
    ids=["float", "signed", "big-endian"],
)
def test_other_tiff_numbers(tmp_path, values):
    tifffile.imwrite(tmp_path / "a.tif", values)
    assert gap(read_image(tmp_path / "a.tif"), three(255 * RAMP)) < 0.5


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_white_is_zero_tiff(tmp_path, dtype):
    values = ((1 - RAMP) * np.iinfo(dtype).max).round().astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="miniswhite")
    assert gap(read_image(tmp_path / "a.tif"), three(255 * RAMP)) < 0.5


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_upright(tmp_path, suffix, orientation):
    turned = np.rot90(RGB)
    stored = [RGB, RGB[:, ::-1], RGB[::-1, ::-1], RGB[::-1]]
    stored += [turned[::-1], turned, turned[:, ::-1], turned[::-1, ::-1]]
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[274] = orientation
    options = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}
    Image.fromarray(stored[orientation - 1]).save(path, exif=exif, **options.get(suffix, {}))
    assert gap(read_image(path), RGB) < 1


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "grey.PNG"),
        ("LA", "grey alpha.png"),
        ("P", "眼底.png"),
        ("P", "palette.BMP"),
        ("RGBA", "œil.TIFF"),
        ("CMYK", "print.JPG"),
        ("CMYK", "print.tif"),
        ("1", "binary.png"),
    ],
)
def test_colour_modes(tmp_path, mode, name):
    source = {"L": GREY, "LA": GREY, "1": np.uint8(255) * (GREY > 150)}.get(mode, RGB)
    picture = Image.fromarray(source).convert(mode, palette=Image.Palette.ADAPTIVE)
    picture.save(tmp_path / name, **({"quality": 98} if "JPG" in name else {}))
    assert list(find_images(tmp_path)) == [tmp_path / name]
    assert gap(read_image(tmp_path / name), source if source is RGB else three(source)) < 2


def test_transparent_is_black(tmp_path):
    Image.new("RGBA", (4, 4), (255, 255, 255, 0)).save(tmp_path / "a.png")
    assert not read_image(tmp_path / "a.png").any()


def test_content_decides_the_format(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "really a png.jpg", "PNG")
    write_dicom(tmp_path / "IM0001", RGB, "RGB", syntax=pydicom.uid.DeflatedExplicitVRLittleEndian)
    assert [gap(read_image(path), RGB) for path in find_images(tmp_path)] == [0, 0]


def test_dicom_colour_is_converted_once(tmp_path):
    ybr = np.array(Image.fromarray(RGB).convert("YCbCr"))
    assert gap(read_image(write_dicom(tmp_path / "a.dcm", ybr, "YBR_FULL")), RGB) < 1.5


def test_dicom_inversion_and_window(tmp_path):
    inverted = write_dicom(tmp_path / "a.dcm", 255 - GREY, "MONOCHROME1")
    assert gap(read_image(inverted), three(GREY)) == 0
    tags = {"RescaleSlope": 2, "RescaleIntercept": -100, "WindowCenter": [300, 0]}
    values = (RAMP * 400).astype("u2")
    path = write_dicom(tmp_path / "b.dcm", values, "MONOCHROME2", 12, WindowWidth=[400, 9], **tags)
    assert gap(read_image(path), three(255 * (2 * RAMP - 0.5).clip(0, 1))) < 1


def test_dicom_palette():
    path = get_testdata_file("examples_palette.dcm", download=False)
    data = pydicom.dcmread(path)
    red = np.frombuffer(data.RedPaletteColorLookupTableData, "<u2")[data.pixel_array]
    assert gap(read_image(path)[..., 0], red / 257) < 1


@pytest.mark.parametrize("suffix", ["dcm", "tif"])
def test_three_frames_are_not_three_channels(tmp_path, suffix):
    frames, path = np.stack([GREY, GREY // 2, GREY // 4]), tmp_path / f"series.{suffix}"
    if suffix == "dcm":
        write_dicom(path, frames, "MONOCHROME2")
    else:
        tifffile.imwrite(path, frames, photometric="minisblack")
    assert frame_names(path) == [f"{path}#{i}" for i in (1, 2, 3)]
    assert gap(np.stack(list(read_frames(path))), three(frames)) == 0
    assert gap(read_image(path), three(GREY)) == 0
    assert [status(f"{path}#{i}") for i in (0, 4)] == ["missing", "missing"]


def test_a_tiff_preview_is_not_a_frame_and_a_hash_may_be_part_of_a_name(tmp_path):
    with tifffile.TiffWriter(tmp_path / "visit#2") as file:
        file.write(RGB[::4, ::4], subfiletype=1)
        file.write(RGB)
    assert [gap(frame, RGB) for frame in read_frames(tmp_path / "visit#2")] == [0]


def test_real_dicom_files(real_data):
    frames = {p.stem: list(read_frames(p)) for p in find_images(real_data / "formats" / "dicom")}
    assert sorted(map(len, frames.values())) == [1, 1, 1, 1, 2, 2, 10]
    for name in (name for name in frames if name.startswith("SC_")):
        assert gap(frames[name][0], frames["SC_rgb_2frame"][0]) < 3
    (plain,) = find_images(real_data / "layouts" / "siim-acr")
    assert gap(frames["Fake_MONOHR1"][0], 255 - read_image(plain)) == 0
    assert len(np.unique(frames["emri_small"][0])) > 80


def test_thickness_maps_have_a_fixed_scale_and_run_no_pickle(tmp_path):
    np.savez(tmp_path / "a.npz", rnflt=[[-9.0, 86, 174, 500]], race=np.array([{}], object))
    assert read_image(tmp_path / "a.npz").tolist() == [[[v] * 3 for v in (0, 64, 128, 255)]]
    np.savez(tmp_path / "pickled.npz", rnflt=np.array([[{}]], object))
    np.savez(tmp_path / "other.npz", bscans=RAMP)
    assert [status(tmp_path / n) for n in ("pickled.npz", "other.npz")] == ["unreadable"] * 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "dcm"])
def test_truncated_files(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    write_dicom(path, RGB, "RGB") if suffix == "dcm" else Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[:-300])
    assert status(path) == "truncated"


def test_other_failures(tmp_path):
    for name, text in [("empty.png", ""), ("text.jpg", "hello"), ("text.npz", "hello")]:
        (tmp_path / name).write_text(text)
        assert status(tmp_path / name) == "unreadable"
    assert status(tmp_path) == "unreadable"
    assert status(tmp_path / "absent.jpg") == "missing"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "dcm"])
@given(place=st.integers(0, 400), value=st.integers(0, 255))
def test_a_damaged_byte_gives_a_picture_or_a_reason(tmp_path_factory, suffix, place, value):
    path = tmp_path_factory.getbasetemp() / f"damaged.{suffix}"
    write_dicom(path, RGB, "RGB") if suffix == "dcm" else Image.fromarray(RGB).save(path)
    data = bytearray(path.read_bytes())
    data[place] = value
    path.write_bytes(data)
    try:
        assert read_image(path).shape[2:] == (3,)
    except BadImage as error:
        assert error.reason


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_limits_are_read_from_the_header(tmp_path, side):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    data = bytearray((tmp_path / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    write_dicom(tmp_path / "b.dcm", RGB, "RGB", Rows=side, Columns=side)
    write_dicom(tmp_path / "c.dcm", RGB, "RGB", NumberOfFrames=side)
    assert [status(path) for path in find_images(tmp_path)] == ["too large"] * 3


def test_too_many_tiff_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_FRAMES", 5)
    for count in (5, 6):
        tifffile.imwrite(tmp_path / f"{count}.tif", np.stack([GREY] * count))
    assert len(frame_names(tmp_path / "5.tif")) == 5
    assert status(tmp_path / "6.tif") == "too large"


def test_find_images(tmp_path):
    for name in ["b/2.JPG", "b/1.png", "a.tif", "c.txt", "README", ".git/x.png", "b/._2.JPG"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    found = find_images([tmp_path, tmp_path / "c.txt"])
    assert [path.name for path in found] == ["a.tif", "1.png", "2.JPG", "c.txt"]
    assert len(list(find_images(tmp_path, everything=True))) == 5
    with pytest.raises(InputError, match="no file or folder"):
        find_images([tmp_path, tmp_path / "absent"])
