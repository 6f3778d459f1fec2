import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from retina_lib.data import cache
from retina_lib.data.cache import load_dataset
from retina_lib.data.drawing import fundus
from retina_lib.data.prepare import Preparation, prepare
from retina_lib.data.tasks import Task
from retina_lib.errors import InputError

SMALL = Preparation(16)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("RETINA_CACHE", str(tmp_path / "cache"))
    (tmp_path / "images").mkdir()
    paths = [tmp_path / "images" / f"{i}.bmp" for i in range(5)]
    for i, path in enumerate(paths):
        Image.fromarray(fundus(i, 32).image).save(path)
    return paths


@pytest.fixture
def decoded(monkeypatch):
    names, real = [], cache.try_prepare
    monkeypatch.setattr(
        cache, "try_prepare", lambda n, *a, **k: names.append(n) or real(n, *a, **k)
    )
    return names


def load(paths, preparation=SMALL, **options):
    table = pd.DataFrame({"image": map(str, paths), "source": "a", "patient": None})
    table = table.assign(split="train", amd=table.index % 2).set_axis(table.index[::-1])
    return load_dataset(table, [Task("amd")], preparation, "test", **options)


def holds(data, paths):
    return np.array_equal(data.images(), [prepare(path, SMALL) for path in paths])


def test_each_file_is_decoded_once(files, decoded):
    rows = [*files, files[1]]
    data = load(rows)
    assert isinstance(data.pixels, np.memmap) and len(data.pixels) == 5 and holds(data, rows)
    assert data.labels.ravel().tolist() == [0, 1, 0, 1, 0, 1]
    assert load(rows).fingerprint == data.fingerprint
    assert holds(load(files[:1:-1]), files[:1:-1])
    assert sorted(decoded) == list(map(str, files))


def test_a_change_is_seen_despite_the_same_size_and_time(files, decoded, tmp_path):
    before, times = load(files), files[2].stat()
    old = before.images()
    Image.fromarray(fundus(9, 32).image).save(files[2])
    os.utime(files[2], ns=(times.st_atime_ns, times.st_mtime_ns))
    after = load(files)
    assert holds(after, files) and after.pixel_id != before.pixel_id
    assert decoded[5:] == [str(files[2])]
    assert (before.images() == old).all()
    assert len(list((tmp_path / "cache").rglob("*.pixels"))) == 1


def test_identity_is_the_bytes_and_the_preparation(files, tmp_path, monkeypatch):
    data = load(files)
    monkeypatch.setenv("RETINA_CACHE", str(tmp_path / "another machine"))
    moved = [shutil.copy(path, tmp_path / f"{9 - i}.bmp") for i, path in enumerate(files)]
    assert load(moved).fingerprint == data.fingerprint
    others = [load(files, Preparation(17)), load(files, Preparation(16, False)), load(files[::-1])]
    assert len({d.pixel_id for d in [data, *others]}) == 4


def test_unreadable_files_are_listed_together_or_skipped(files, decoded):
    files[1].write_text("no")
    good = files[3].read_bytes()
    files[3].unlink()
    with pytest.raises(InputError, match=r"(?s)2 image.*1.bmp is unreadable.*3.bmp is missing"):
        load(files)
    data = load(files, skip_unreadable=True)
    assert holds(data, files[::2]) and data.labels.ravel().tolist() == [0, 0, 0]
    assert decoded.count(str(files[0])) == 1
    files[3].write_bytes(good)
    assert len(load(files, skip_unreadable=True)) == 4
    with pytest.raises(InputError, match="cannot be read"):
        load(files[1:2], skip_unreadable=True)
    with pytest.raises(InputError, match="no images"):
        load([])


def test_frames_become_rows_of_one_patient(files, tmp_path):
    first, *rest = (Image.open(path) for path in files[:3])
    first.save(series := tmp_path / "series.tif", save_all=True, append_images=rest)
    data = load([files[4], series, f"{series}#2"])
    assert holds(data, [files[4], *files[:3], files[1]])
    assert data.table["image"].tolist()[1:4] == [f"{series}#{i}" for i in (1, 2, 3)]
    assert data.labels.ravel().tolist() == [0, 1, 1, 1, 0]
    assert data.patients.tolist()[:4] == [0, 1, 1, 1]


@pytest.mark.parametrize("pattern", ["*.pixels", "*.json"])
def test_a_damaged_cache_is_rebuilt(files, tmp_path, pattern):
    load(files)
    (path,) = (tmp_path / "cache").rglob(pattern)
    path.write_bytes(path.read_bytes()[:100])
    assert holds(load(files), files)


def test_the_least_recently_used_packs_are_dropped(files, decoded, monkeypatch):
    monkeypatch.setattr(cache, "KEPT_BYTES", 3 * 16**2)  # one picture
    first, second = load(files[:1]), load(files[1:2])
    for data in (first, second):
        os.utime(data.pixels.filename, (0, 0))
    load(files[:1])
    assert holds(load(files[2:]), files[2:]) and holds(second, files[1:2])
    decoded.clear()
    assert holds(load(files[:2]), files[:2]) and decoded == [str(files[1])]


def test_an_interrupted_build_leaves_nothing(files, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="RETINA_CACHE"):
        patch.setattr(os, "fsync", full)
        load(files)
    assert {p.name for p in (tmp_path / "cache").glob("images/*/*")} <= {"lock"}
    assert holds(load(files), files)


def test_two_processes_decode_once_between_them(files):
    script = """
import sys, time
from retina_lib.data import cache
real = cache.try_prepare
def slow(*args, **options):
    sys.stdout.write("decoded ")
    time.sleep(0.1)
    return real(*args, **options)
cache.try_prepare = slow
print(flush=True)
input()
print(cache.cache_images(sys.argv[1:], cache.Preparation(16))[1].sum())
"""
    command, pipe = [sys.executable, "-c", script, *files], subprocess.PIPE
    pair = [subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) for _ in range(2)]
    for process in pair:
        process.stdout.readline()
    for process in pair:
        process.stdin.write(b"\n")
    words = b" ".join(process.communicate()[0] for process in pair).decode().split()
    assert sorted(words) == [str(load(files).pixels.sum())] * 2 + ["decoded"] * 5
