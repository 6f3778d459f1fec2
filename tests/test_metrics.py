import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from retina_lib.data.dataset import Dataset
from retina_lib.data.tasks import SCREENING_TASKS
from retina_lib.metrics.calibration import confidence_scores
from retina_lib.metrics.classification import decision_scores, macro_auc
from retina_lib.metrics.scoring import mean_score, resamplings, score


def test_f_and_kappa_match_the_authors(golden):
    data, _ = golden("psscreen_metrics")
    names = [task.name for task in SCREENING_TASKS]
    sources = [key.removesuffix(".labels") for key in data if key.endswith(".labels")]
    table = pd.concat(
        [
            pd.DataFrame(data[f"{s}.labels"].numpy(), columns=names).assign(source=s)
            for s in sources
        ],
        ignore_index=True,
    )
    table = table.replace(-1, np.nan).assign(patient=None, split="test")
    probabilities = np.concatenate([data[f"{s}.logits"].sigmoid().numpy() for s in sources])
    sheet = score(Dataset("golden", table, SCREENING_TASKS, np.empty(0), ""), probabilities)
    for metric in ("F", "QWK"):
        for source in sources:
            ours = [v[0] for (s, _, m), v in sheet.items() if (s, m) == (source, metric)]
            assert ours == pytest.approx(data[f"{source}.{metric}"].tolist(), abs=1e-9)
        assert mean_score(sheet, metric)[0] == pytest.approx(data[f"m{metric}"].item(), abs=1e-9)


@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, 10**6), st.integers(2, 6), st.integers(1, 30), st.booleans())
def test_weights_act_as_copies_in_scikit_learn(seed, classes, count, ordered):
    rng = np.random.default_rng(seed)
    truth, weights = rng.integers(classes, size=count), np.r_[1, rng.integers(3, size=count - 1)]
    p = rng.multinomial(6, np.ones(classes) / classes, count) / 6
    ours = decision_scores(truth, p.argmax(1), classes, weights[None] * 1.0, ordered)
    ours["AUC"] = macro_auc(truth, p, weights[None] * 1.0)
    confidence = confidence_scores(truth, p, weights[None] * 1.0)

    truth, p = truth.repeat(weights), p.repeat(weights, 0)
    np.testing.assert_allclose(
        list(confidence.values()),
        list(confidence_scores(truth, p, np.ones((1, len(p)))).values()),
        atol=1e-12,
    )
    said, present = p.argmax(1), np.unique(truth)
    macro = metrics.precision_recall_fscore_support(truth, said, labels=present, average="macro")
    expected = dict(zip(["precision", "sensitivity", "F1"], macro, strict=False)) | {
        "OA": metrics.accuracy_score(truth, said),
        "F": metrics.f1_score(truth, said, average="macro"),
        "QWK": metrics.cohen_kappa_score(
            truth, said, labels=range(classes), weights="quadratic" if ordered else None
        ),
        "specificity": np.mean([np.mean(said[truth != k] != k) for k in present]),
        "AUC": np.mean([metrics.roc_auc_score(truth == k, p[:, k]) for k in present]),
    }
    assert {name: value[0] for name, value in ours.items()} == pytest.approx(expected, nan_ok=True)


def test_confidence_scores_by_hand():
    p = np.array([[0.1, 0.9], [0.2, 0.8], [0.7, 0.3], [0.62, 0.38]])
    scores = confidence_scores(np.array([1, 0, 0, 0]), p, np.ones((1, 4)))
    assert scores["ECE"] == pytest.approx((0.1 + 0.8 + 0.3 + 0.38) / 4)
    assert scores["error_AUROC"] == pytest.approx(1 / 3)
    assert scores["AURC"] == pytest.approx((0 + 1 / 2 + 1 / 3 + 1 / 4) / 4)


def test_resampling_keeps_patients_whole_and_repeats():
    patients = np.array([7, 7, 3, 9, 9, 9])
    weights = np.vstack(list(resamplings(patients, "clinic", 50)))
    assert weights.shape == (51, 6) and (weights[:, [0, 2, 3]].sum(1) == 3).all()
    assert (weights[:, 0] == weights[:, 1]).all() and (weights[:, 3] == weights[:, 5]).all()
    assert (weights == np.vstack(list(resamplings(patients + 100, "clinic", 50)))).all()
