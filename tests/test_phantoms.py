import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retina_lib.data.drawing import ANGIOGRAM_FINDINGS, OCT_FINDINGS
from retina_lib.data.phantoms import (
    angiogram,
    fundus,
    grading_phantoms,
    oct_scan,
    screening_phantoms,
)
from retina_lib.errors import InputError

LESIONS = [
    *[(angiogram, {name: 1}, name) for name in ANGIOGRAM_FINDINGS],
    *[(oct_scan, {name: 1}, name) for name in OCT_FINDINGS],
    (fundus, {"dr_grade": 1}, "microaneurysm"),
    (fundus, {"dr_grade": 2}, "exudate"),
    (fundus, {"dr_grade": 3}, "haemorrhage"),
    (fundus, {"dr_grade": 4}, "new_vessels"),
    (fundus, {"amd": 1}, "drusen"),
    (fundus, {"hr": 1}, "cotton_wool"),
    (fundus, {"pm": 1}, "atrophy"),
]


@given(
    st.sampled_from([fundus, angiogram, oct_scan]),
    st.integers(0, 2**62),
    st.integers(8, 130),
    st.integers(0, 5),
)
def test_a_seed_fixes_the_picture(draw, seed, size, camera):
    phantom = draw(seed, size, camera)
    assert phantom.image.shape == (size, size, 3) and phantom.image.dtype == np.uint8
    assert all(m.shape == (size, size) and m.dtype == bool for m in phantom.masks.values())
    assert (phantom.image == draw(seed, size, camera).image).all()
    assert (phantom.image != draw(seed + 1, size, camera).image).any()


@pytest.mark.parametrize(("draw", "findings", "lesion"), LESIONS)
def test_lesions_show_where_their_masks_are_at_32_pixels(draw, findings, lesion):
    for seed in range(6):
        healthy, ill = draw(seed, 32, seed), draw(seed, 32, seed, findings)
        change = np.abs(ill.image.astype(int) - healthy.image).max(axis=2)
        assert lesion not in healthy.masks
        assert change[ill.masks[lesion]].mean() > 12


def test_glaucoma_widens_the_cup():
    healthy, ill = (fundus(0, findings={"glaucoma": g}).masks for g in (0, 1))
    assert healthy["cup"].sum() / healthy["disc"].sum() < 0.25
    assert ill["cup"].sum() / ill["disc"].sum() > 0.6


def test_each_seed_has_its_own_vessels():
    a, b = (fundus(seed).masks["vessels"] for seed in (0, 1))
    assert (a & b).sum() < 0.3 * a.sum()
    assert (a == angiogram(0).masks["vessels"]).mean() > 0.98


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fundus(0, findings={"glaucome": 1}), "Did you mean 'glaucoma'"),
        (lambda: fundus(0, findings={"dr_grade": 5}), "0 to 4"),
        (lambda: oct_scan(0, camera=6), "no camera 6"),
        (lambda: grading_phantoms(14, 32), "at least 15"),
        (lambda: screening_phantoms(5, 32), "at least 6"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("count", [6, 13])
def test_screening_splits(count):
    data = screening_phantoms(count, 16)
    table = data.table
    assert len(data) == 6 * count and data.synthetic and (data.labels >= 0).all()
    assert (table.groupby(["source", "split"])[["normal", "amd", "pm"]].nunique() == 2).all().all()
    assert (table.groupby(data.patients)["split"].nunique() == 1).all()
    assert np.bincount(data.patients).max() == 2
    assert (table["normal"] == (data.labels[:, 1:].sum(axis=1) == 0)).all()


def test_a_row_can_be_redrawn_and_every_argument_is_in_the_fingerprint():
    data = grading_phantoms(15, 16)
    row = data.table.iloc[3]
    redrawn = fundus(row["seed"], 16, row["camera"], {"dr_grade": row["dr_grade"]})
    assert (redrawn.image == data.pixels[3]).all()
    others = [grading_phantoms(*args) for args in [(15, 16), (16, 16), (15, 17), (15, 16, 1)]]
    assert [d.fingerprint == data.fingerprint for d in others] == [True, False, False, False]
