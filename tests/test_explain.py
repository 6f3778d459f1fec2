import json
import shutil
from dataclasses import replace
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import roc_auc_score

from retina_lib.data.drawing import fundus
from retina_lib.data.images import read_image
from retina_lib.data.phantoms import grading_phantoms
from retina_lib.data.prepare import Preparation, prepare
from retina_lib.data.tasks import DR_GRADE, Task
from retina_lib.errors import InputError, Unavailable
from retina_lib.explain import probe as probing
from retina_lib.explain.analyses import cells_of
from retina_lib.explain.embedding import separation, tsne
from retina_lib.explain.gradcam import Frame, localisation
from retina_lib.explain.lesions import concept_patches, find_marked
from retina_lib.explain.probe import Probe
from retina_lib.explain.tcav import concept_test, tcav
from retina_lib.methods.registry import METHODS, method_class
from retina_lib.training.config import RunConfig
from retina_lib.training.devices import as_images
from retina_lib.training.store import Analysis, RunStore
from retina_lib.workflows.cli import main
from retina_lib.workflows.model import Model, save_model
from retina_lib.workflows.study import Study

AMD = Task("amd")
MAMBA = {"depths": [1, 1], "dims": [8, 16]}
SWIN = {"depths": [1, 1], "num_heads": [1, 1], "embed_dim": 8}
NOISE = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)


def build(name, tasks=(AMD,), size=64, **options):
    torch.manual_seed(0)
    kind = method_class(name)
    small = {"backbone": "test_resnet", "neck_width": 16, "attention_width": 8}
    if name == "clear":
        small = {"architecture": MAMBA}
    small = {key: v for key, v in small.items() if key in kind.Options.__dataclass_fields__}
    return kind(tasks, kind.parse(small | options), size, fetch=False).eval()


def eyes(seeds, size=32, **findings):
    return np.stack([fundus(seed, size, findings=findings).image for seed in seeds])


@pytest.mark.parametrize(
    "name", [name for name in METHODS if not name.startswith(("constant", "zero-shot", "exam-"))]
)
def test_every_method_is_probed_and_left_as_it_was(name):
    method = build(name, [DR_GRADE])
    if name == "default":  # its readout starts at zero
        torch.nn.init.normal_(method.committee.readout)
    probe = Probe(method, NOISE)
    before, keys = method(probe.images), list(method.state_dict())
    for target in probing.targets(method.tasks):
        assert (probe.grad_cam(target) >= 0).all() and probe.gradients(target).any()
    assert len(probe.features()) == 2
    assert torch.equal(method(probe.images), before) and list(method.state_dict()) == keys
    assert all(p.grad is None for p in method.parameters())


@pytest.mark.parametrize(
    ("name", "backbone", "architecture", "side"),
    [
        ("classifier", "test_resnet", None, 2),
        ("classifier", "test_convnext", None, 2),
        ("classifier", "test_vit", None, 4),
        ("classifier", "test_vit2", None, 4),
        ("classifier", "vit_small_patch16_dinov3", {"depth": 1}, 4),
        ("classifier", "swin_tiny_patch4_window7_224", SWIN, 8),
        ("classifier", "medmamba_tiny", MAMBA, 8),
        ("classifier", "vmamba_tiny", MAMBA, 8),
        ("clear", "medmamba_tiny", MAMBA, 8),
        ("multiheads", "test_vit", None, 4),
    ],
)
def test_every_family_gives_an_upright_map(name, backbone, architecture, side):
    shape = {"architecture": architecture} if architecture else {}
    method = build(name, backbone=backbone, **shape)
    pixels = np.full((2, 64, 64, 3), 128, np.uint8)
    pixels[1, :16, 48:] = NOISE[0, :16, :16] // 128 * 255  # at the top right
    probe, seen = Probe(method, pixels), []
    probe.tap.register_forward_hook(lambda _, __, output: seen.append(output))
    assert probe.grad_cam("amd").shape == (2, side, side) and probe.gradients("amd").any()
    row, column = divmod(int((seen[0][1] - seen[0][0]).norm(dim=0).argmax()), side)
    assert row < side / 2 <= column
    logits = method.logits(probe.images)
    expected = logits[:, 0] if name == "multiheads" else logits[:, 1] - logits[:, 0]
    torch.testing.assert_close(probe.score(probe.images, "amd"), expected)


def test_grad_cam_of_a_linear_head_is_its_class_activation_map():
    method = build("multiheads", [AMD, DR_GRADE], size=96)
    probe = Probe(method, NOISE)
    maps = torch.einsum("kc,bchw->kbhw", method.head.weight, method.backbone(probe.images))
    assert maps.max() > 0
    for k, target in enumerate(probing.targets(method.tasks)[:-1]):
        np.testing.assert_allclose(probe.grad_cam(target), maps[k].relu().detach() / 9, atol=1e-6)


def test_features_are_what_the_last_layer_reads():
    method = build("clear", [DR_GRADE])
    probe = Probe(method, NOISE)
    logits = method.network.head.out(torch.tensor(probe.features()))
    torch.testing.assert_close(logits, method.logits(probe.images))


@given(
    st.integers(1, 8),
    st.tuples(*[st.integers(0, 90)] * 4),
    st.integers(70, 120),
    st.sampled_from([1, 8]),
    st.booleans(),
)
def test_a_spot_comes_back_to_where_it_was(tmp_path_factory, turn, margins, height, zoom, crop):
    image = np.full((height, 100, 3), (150, 60, 0), np.uint8)
    image[10:22, 70:82, 2] = 255
    image = np.pad(image, [margins[:2], margins[2:], (0, 0)]).repeat(zoom, 0).repeat(zoom, 1)
    file, exif = tmp_path_factory.mktemp("spot") / "eye.jpg", Image.Exif()
    exif[0x0112] = turn
    Image.fromarray(image).save(file, exif=exif, quality=95, subsampling=0)
    upright, preparation = read_image(file), Preparation(128, crop)
    frame = Frame.of_file(file, upright.shape, preparation)
    heat = frame.back(prepare(file, preparation)[..., 2])
    places = [np.argwhere(values > 128).mean(0) for values in (heat, upright[..., 2])]
    assert heat.shape == upright.shape[:2] and np.allclose(*places, atol=1.5 * zoom)


def test_localisation_counts_only_the_retina():
    rng, retina = np.random.default_rng(0), np.arange(100) < np.full((80, 1), 70)
    lesions, heat = (rng.random((80, 100)) < 0.002) & retina, rng.random((80, 100)).round(1)
    heat[~retina], heat[tuple(np.argwhere(lesions)[0])] = 9, 2
    share = 100 * heat[lesions].sum() / heat[retina].sum()
    expected = [roc_auc_score(lesions[retina], heat[retina]), share, 100]
    np.testing.assert_allclose(localisation([heat], lesions, retina)[0], expected)
    assert np.isnan(localisation([heat], lesions & False, retina)).all()


@pytest.fixture(scope="module")
def trained():
    """A network that has learned to see exudates in phantoms."""
    method = build("multiheads", size=32).train()
    images = as_images(torch.tensor(np.r_[eyes(range(12)), eyes(range(12), dr_grade=2)]))
    optimiser = torch.optim.Adam(method.parameters(), 3e-3)
    for _ in range(40):
        optimiser.zero_grad()
        method.objectives(images, (torch.arange(24)[:, None] >= 12).float())["model"].backward()
        optimiser.step()
    return method.eval()


@pytest.fixture(scope="module")
def sets():
    return eyes(range(20, 28), dr_grade=2), eyes(range(30, 50), dr_grade=2), eyes(range(50, 70))


def test_a_planted_concept_is_significant_and_a_random_one_is_not(trained, sets):
    scored, present, absent = sets
    planted, reverse = (tcav(trained, "amd", scored, *s) for s in (sets[1:], sets[:0:-1]))
    assert planted.p < 0.01 and planted.score == 100 and planted.separability > 70
    assert 40 < planted.random.mean() < 60
    assert reverse.p < 0.01 and reverse.score == 0 and reverse.slope < 0
    mixed = np.random.default_rng(0).permutation(np.r_[present, absent])
    assert tcav(trained, "amd", scored, mixed[:20], mixed[20:]).p > 0.05


@pytest.mark.parametrize("paired", [False, True])
def test_arbitrary_concepts_pass_one_time_in_twenty(paired):
    rng = np.random.default_rng(0)
    p = np.empty(200)
    for i in range(len(p)):
        present, absent = 1 + rng.normal(size=(2, 9, 4)) + 5 * paired * rng.normal(size=(9, 4))
        absent = absent if paired else absent[:6]
        p[i] = concept_test(present, absent, rng.normal(size=(2, 4)), i, paired).p_concepts
    assert 0.015 < (p < 0.05).mean() < 0.09 and 0.4 < p.mean() < 0.6


def test_an_untrained_head_beats_random_concepts_but_not_random_readouts():
    rng = np.random.default_rng(0)
    present, absent = rng.normal(size=(2, 15, 24))
    present += 3 * rng.normal(size=24)
    found = [concept_test(present, absent, rng.normal(size=(1, 24))) for _ in range(60)]
    assert np.mean([t.p_concepts < 0.05 for t in found]) > 0.4
    assert np.mean([t.p < 0.05 for t in found]) < 0.12


def test_tcav_depends_on_the_model_alone(trained, sets, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    first, other = (tcav(method, "amd", *sets) for method in (trained, build("multiheads")))
    monkeypatch.setattr(probing, "batch_size", lambda method: 3)
    assert tcav(trained, "amd", *sets).slope == pytest.approx(first.slope, rel=1e-4)
    assert other.slope != pytest.approx(first.slope, rel=0.1) and not list(tmp_path.iterdir())


def test_the_score_is_captums(tmp_path):
    from captum.concept import TCAV, Classifier, Concept

    class Means(Classifier):
        def __init__(self):
            pass

        def train_and_eval(self, dataloader, **kwargs):
            x, y = map(torch.cat, zip(*dataloader, strict=True))
            self.vector = x[y == 0].mean(0) - x[y == 1].mean(0)
            return {}

        def weights(self):
            return torch.stack([self.vector, -self.vector])

        def classes(self):
            return [0, 1]

    method = build("psscreen-v2", size=32)  # its last map has one position
    with torch.no_grad():
        method.head.classifier.hidden.weight *= 300  # so that the gradients differ
    pixels = np.random.default_rng(1).integers(256, size=(60, 1, 1, 3), dtype=np.uint8)
    parts = np.split(pixels.repeat(32, 1).repeat(32, 2), [40, 50])
    scored, *examples = (as_images(torch.tensor(part)) for part in parts)
    concepts = [Concept(i, f"c{i}", [images]) for i, images in enumerate(examples)]
    ours = tcav(method, "amd", *parts).score
    theirs = TCAV(method, ["backbone"], classifier=Means(), save_path=str(tmp_path))
    share = theirs.interpret(scored, [concepts], target=0)["0-1"]["backbone"]["sign_count"][0]
    assert 0 < ours < 100 and ours == pytest.approx(100 * share.item())


def test_separation_by_hand_and_degenerate_features():
    features = np.array([[1.0, 0], [5, 0], [0, 1], [0, 2], [3, 0.1]])
    scores = separation(features, np.array([0, 0, 1, 1, 1]))
    assert scores["1-NN accuracy"].tolist() == [100, 100, 100, 100, 0]
    assert scores["silhouette ×100"][0] == pytest.approx(100) and scores["silhouette ×100"][4] < -95
    assert np.isnan(separation(features, np.zeros(5))["1-NN accuracy"]).all()
    assert not tsne(np.zeros((5, 3))).any()
    with pytest.raises(InputError, match="20,000"):
        tsne(np.zeros((20_001, 1)))


@pytest.mark.parametrize(
    ("name", "image", "mask", "lesion"),
    [
        (
            "IDRiD",
            "A. Segmentation/1. Original Images/b. Testing Set/IDRiD_55.jpg",
            "A. Segmentation/2. All/b. Testing Set/3. Hard Exudates/IDRiD_55_EX.tif",
            (255, 0, 0),
        ),
        ("PALM", "Validation/Images/V1.jpg", "Validation/Lesion Masks/Atrophy/V1.bmp", (0, 0, 0)),
        ("ADAM", "Training400/AMD/A1.jpg", "Lesion_Masks/scar/A1.bmp", (0, 0, 0)),
        (
            "DDR",
            "lesion_segmentation/valid/image/007.jpg",
            "lesion_segmentation/valid/segmentation label/MA/007.tif",
            (255, 255, 255),
        ),
    ],
)
def test_official_mask_layouts(tmp_path, name, image, mask, lesion):
    with pytest.raises(Unavailable, match=f"{name}.*https://"):
        find_marked(name, tmp_path)
    phantom = fundus(0, 100, findings={"amd": 1})
    truth, ground = phantom.masks["drusen"], 0 if any(lesion) else 255
    for file, values in [
        (image, phantom.image),
        (mask, np.where(truth[..., None], lesion, ground)),
    ]:
        (tmp_path / file).parent.mkdir(parents=True)
        Image.fromarray(values.astype(np.uint8)).save(tmp_path / file)
    marked = find_marked(name, tmp_path)
    assert (next(marked.read(32)).lesions == truth).all()
    assert [len(patches) for patches in concept_patches(marked, 32)] == [1, 1]
    before = marked.fingerprint
    Image.new("L", (9, 9)).save(tmp_path / mask)
    assert find_marked(name, tmp_path).fingerprint != before
    with pytest.raises(InputError, match="size"):
        next(marked.read(32))


def test_real_originals_come_back_and_exudates_are_bright(real_data):
    for name in ["idrid_IDRiD_04.jpg", "hygd_39_0.jpg", "rfmid_70.png"]:
        file, preparation = real_data / "fundus" / "originals" / name, Preparation(224)
        image = read_image(file)
        back = Frame.of_file(file, image.shape, preparation).back(
            prepare(file, preparation)[..., 0]
        )
        assert np.abs(back - image[..., 0])[::7, ::7].mean() < 3
    marked = find_marked("IDRiD", real_data, "hard_exudate")
    assert len(marked.masks) == 81
    for image, lesions, pixels, frame in islice(marked.read(224), 5):
        spots = frame.back(pixels[..., 1] - cv2.blur(pixels[..., 1].astype(float), (9, 9)))
        maps = [spots, np.roll(spots, 3, 0), np.roll(spots, 3, 1)]
        aligned, *shifted = localisation(maps, lesions, image[..., 0] > 30)[:, 0]
        assert aligned > max(shifted) + 0.1


def test_findings_are_kept_once_and_go_stale_with_the_record(tmp_path, monkeypatch):
    calls, study = [], Study(out=str(tmp_path), device="cpu")
    render, runs = replace(study, only=[]), tmp_path / "smoke" / "runs"
    training = RunConfig("constant", image_size=1, steps=2, validations=1), grading_phantoms(15, 32)

    def compute(method):
        calls.append(method)
        return {("all", "all", "x"): np.array([0.25, 1, 2])}, {"places": np.eye(2)}

    def absent(method):
        raise Unavailable("Get it.")

    analysis = Analysis("example", 1, compute)
    grid = {"a": (training, analysis), "b": (training, Analysis("other", 1, absent))}
    assert [study.derive(grid)["b"].status for _ in range(2)] == ["not run: Get it."] * 2
    assert len(calls) == 1
    with monkeypatch.context() as patched:
        patched.delattr(RunStore, "model")
        result = render.derive(grid)["a"]
        assert result.values(*cells_of("", "", ["x"])).tolist() == [[0.25, 1, 2]]
        assert (result.records[0].arrays["places"] == np.eye(2)).all()
        for changed in (replace(analysis, revision=2), replace(analysis, inputs="new masks")):
            with pytest.raises(Unavailable):
                render.derive({"a": (training, changed)})
        patched.setattr(method_class("constant"), "revision", 99)
        with pytest.raises(Unavailable):
            render.derive(grid)
    next(runs.glob("*.json")).unlink()
    study.derive(grid)
    assert len(calls) == 2
    (file,) = runs.glob("*.example.npz")
    np.savez(file, about=json.dumps({"format": 2}))
    with pytest.raises(InputError, match="later release"):
        render.derive(grid)


def test_findings_of_a_network_trained_again_state_that_training(tmp_path, monkeypatch):
    study = Study(out=str(tmp_path), device="cpu")
    training = RunConfig("constant", image_size=1, steps=2, validations=1), grading_phantoms(15, 32)
    analysis = Analysis("example", 1, lambda _: ({("all", "all", "x"): np.zeros(2)}, {}))
    (first,) = study.run({"a": training})["a"].records
    shutil.rmtree(study.folder / "work")
    monkeypatch.setattr("retina_lib.training.provenance.hardware", lambda _: "another machine")
    study.derive({"a": (training, analysis)})
    shutil.rmtree(study.folder / "work")
    (found,) = replace(study, only=[]).derive({"a": (training, analysis)})["a"].records
    assert found.facts["hardware"] == "another machine"
    assert study.run({"a": training})["a"].records[0].facts == first.facts


@pytest.fixture
def clinic(tmp_path, monkeypatch, trained, sets):
    monkeypatch.chdir(tmp_path)
    save_model(Model(trained, crop=False), "model")
    for folder, pixels in zip(["eyes", "with $x^$", "without"], sets, strict=True):
        Path(folder).mkdir()
        for i, picture in enumerate(pixels[:10]):
            Image.fromarray(picture).save(f"{folder}/{i}.png")
        Path(folder, "00.png").write_text("not a picture")
    return lambda *words: main(["explain", "--device", "cpu", *words])


def test_heatmaps_skip_bad_files_and_overwrite_nothing(clinic, capsys):
    tasks = [AMD, Task("kind", "multiclass", ("a/b", "a_b", "../c")), DR_GRADE]
    save_model(Model(build("multiheads", tasks), crop=True), "many")
    words = ["many", "eyes", "without/0.png", "--out", "eyes"]
    assert clinic(*words) == 0 and "9 ok, 1 unreadable" in capsys.readouterr().out
    table = pd.read_csv("eyes/gradcam.csv").dropna()
    assert table["heatmap"].nunique() == 27 and len(list(Path("eyes/gradcam").iterdir())) == 54
    assert list(table["target"][:3:2]) == ["amd", "dr_grade"]
    assert clinic(*words) == 2 and "--overwrite" in capsys.readouterr().err
    Path("eyes/gradcam.csv").unlink()
    assert clinic(*words) == 2
    assert clinic(*words, "--overwrite", "--target", "kind") == 0
    assert len(pd.read_csv("eyes/gradcam.csv")) == 10  # its own pictures are not read back


def test_tcav_and_tsne_on_files(clinic):
    concept = ["--kind", "tcav", "--concept", "with $x^$", "--against", "without"]
    assert clinic("model", "eyes", "--out", "out", *concept) == 0
    (row,) = pd.read_csv("out/tcav.csv").itertuples()
    assert row.p < 0.05 and (row.score, row.examples, row.scored) == (100, 10, 8)
    assert (pd.read_csv("out/tcav_files.csv")["status"] == "unreadable").sum() == 3

    rows = [(f"{f}/{i}.png", k) for k, f in enumerate(["without", "eyes"]) for i in range(8)]
    pd.DataFrame(rows, columns=["image", "amd"]).to_csv("labels.csv", index=False)
    words = ["model", "eyes", "without", "--out", "out", "--kind", "tsne"]
    assert clinic(*words, "--labels", "labels.csv") == 0
    table, scores = pd.read_csv("out/tsne.csv"), pd.read_csv("out/tsne_scores.csv")
    assert table[["image", "x", "label"]].count().tolist() == [20, 18, 16]
    assert scores["value"][1] > 70 and set(scores["images"]) == {16}
    assert clinic(*words) == 2 and clinic(*words, "--overwrite") == 0
    assert pd.read_csv("out/tsne_scores.csv").empty


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model eyes --target amdd", "Did you mean 'amd'"),
        ("model eyes --kind tcav", "--concept"),
        ("model eyes --labels eyes", "--kind tsne"),
        ("model eyes --kind tcav --concept eyes/0.png --against without", "needs 5"),
        ("model eyes/00.png --kind tsne", "unreadable"),
        ("model eyes/0.png --kind tsne", "takes 4"),
        ("constant eyes", "no feature map"),
    ],
)
def test_refusals_write_nothing(clinic, capsys, words, message):
    save_model(Model(build("constant"), crop=False), "constant")
    assert clinic(*words.split(), "--out", "out") == 2 and message in capsys.readouterr().err
    assert not list(Path("out").glob("*"))
