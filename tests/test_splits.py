import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retina_lib.data.labels import read_labels
from retina_lib.data.splits import assign_splits
from retina_lib.data.tasks import SCREENING_TASKS, Task
from retina_lib.errors import InputError

AMD = [Task("amd")]


def cohort(patients=200, source="a", **columns):
    numbers = np.arange(patients).repeat(2)
    table = {"source": source, "patient": numbers.astype(str), "amd": (numbers % 10 == 0) * 1}
    return pd.DataFrame(table | {"split": None} | columns)


def test_shares_and_prevalence():
    split = assign_splits(cohort(), AMD).groupby("split")["amd"]
    assert split.size().to_dict() == {"train": 280, "val": 60, "test": 60}
    assert split.sum().to_dict() == {"train": 28, "val": 6, "test": 6}


def test_a_split_depends_on_the_seed_and_not_on_other_sources():
    def split(table, seed=0):
        return assign_splits(table, AMD, seed)["split"].tolist()

    assert split(cohort()) != split(cohort(), seed=1)
    assert split(pd.concat([cohort(50, "b"), cohort(source="c")]))[100:] == split(cohort())


@pytest.mark.parametrize("size", range(5))
def test_tiny_tables_fill_train_first(size):
    split = assign_splits(cohort(size, amd=1), AMD)["split"]
    assert set(split) == set(["train", "val", "test"][:size])


def test_validation_is_carved_only_where_there_is_none():
    carved = cohort(split=["train"] * 340 + ["test"] * 60)
    complete = cohort(source="b", split=["train"] * 398 + ["val"] * 2)
    unseen = cohort(source="c", split="test")
    split = assign_splits(pd.concat([carved, complete, unseen]), AMD)["split"].tolist()
    assert split[:340].count("val") == 60
    assert split[340:] == [*carved["split"][340:], *complete["split"], *unseen["split"]]


def test_blank_rows_follow_their_patient():
    table = cohort(3, split=["test", None, None, "val", None, None])
    assert assign_splits(table, AMD)["split"].tolist() == ["test"] * 2 + ["val"] * 2 + ["train"] * 2


def test_an_exam_and_a_repeated_file_stay_together():
    for column in ["exam", "image"]:
        table = cohort(30).rename(columns={"patient": column}).assign(patient=None)
        assert assign_splits(table, AMD).groupby(column)["split"].nunique().max() == 1


def test_impossible_shares():
    with pytest.raises(InputError, match="sum below 1"):
        assign_splits(cohort(), AMD, val=15, test=15)


ROW = st.tuples(
    st.sampled_from("ab"),
    st.none() | st.sampled_from("123456789"),
    st.sampled_from([None, 0, 1]),
    st.sampled_from([None, None, None, "train", "train", "val", "test"]),
)


@given(st.lists(ROW, min_size=2, max_size=30), st.booleans(), st.data())
def test_no_new_leak_and_no_lost_split(rows, keep_given, data):
    table = pd.DataFrame(rows, columns=["source", "patient", "amd", "split"])
    table = table if keep_given else table.assign(split=None)
    copies = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=2, max_size=3))
    before, after = table["split"], assign_splits(table, AMD, together=[copies])["split"]
    assert after.isin(["train", "val", "test"]).all()
    fixed = before.isin(["val", "test"])
    assert after[fixed].tolist() == before[fixed].tolist()
    assert not (before.eq("train") & after.eq("test")).any()
    groups = [set(rows) for rows in table.groupby(["source", "patient"]).indices.values()]
    joined = set(copies).union(*(group for group in groups if group & set(copies)))
    for group in [joined, *(group for group in groups if not group & joined)]:
        assert after[list(group)].nunique() == max(1, before[list(group)].nunique())


def test_every_real_class_keeps_its_share(real_data):
    table = read_labels(real_data / "fundus/odir").assign(split=None)
    table = assign_splits(table, SCREENING_TASKS)
    assert table.groupby("patient")["split"].nunique().max() == 1
    for task in SCREENING_TASKS:
        counts = pd.crosstab(table[task.name], table["split"])[["train", "val", "test"]]
        wanted = np.outer(counts.sum(axis=1), [0.7, 0.15, 0.15])
        np.testing.assert_allclose(counts, wanted, rtol=0.02, atol=2)
