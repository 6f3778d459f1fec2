"""Zero-shot scoring, on a tiny random CLIP."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoProcessor

from retina_lib.data.tasks import DR_GRADE, SCREENING_TASKS, Task, output_names
from retina_lib.errors import InputError, Unavailable
from retina_lib.methods.zero_shot import ZeroShot
from retina_lib.models.text import DESCRIPTIONS
from retina_lib.models.zero_shot import candidates, to_probabilities, write_random_clip, zero_shot

IMAGES = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8)
AMD = [Task("amd")]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    write_random_clip(folder := tmp_path_factory.mktemp("clip"))
    return folder


@torch.no_grad()
def test_one_text_a_class_gives_the_models_own_softmax(clip):
    texts = ["a cloudy lens", "small yellow drusen", "normal fundus"]
    inputs = AutoProcessor.from_pretrained(clip)(
        text=texts, images=list(IMAGES), padding="max_length", max_length=8, return_tensors="pt"
    )
    logits = AutoModel.from_pretrained(clip)(**inputs).logits_per_image
    tasks = [Task("kind", "multiclass", ("a", "b")), Task("amd")]
    own = dict(zip(["kind_a", "kind_b", "amd", "normal"], [*texts[:2], *texts[1:]], strict=True))
    expected = torch.cat([logits[:, :2].softmax(1), logits[:, 1:].softmax(1)[:, :1]], 1)
    assert expected.std(0).min() > 1e-3
    got = zero_shot(clip, tasks, IMAGES, own, prompt="", batch_size=2)
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_class_named_after_a_disease_gets_its_descriptions(clip):
    task = Task("diagnosis", "multiclass", ("normal", "amd"))
    np.testing.assert_allclose(
        zero_shot(clip, [task], IMAGES)[:, 1:], zero_shot(clip, AMD, IMAGES), atol=1e-5
    )


@given(st.lists(st.sampled_from(SCREENING_TASKS), min_size=1, unique=True), st.integers(0, 99))
def test_binary_outputs_keep_the_order_of_the_logits(tasks, seed):
    logits = torch.randn(4, len(candidates(tasks)), generator=torch.manual_seed(seed)).double()
    probabilities, names = to_probabilities(logits, tasks), output_names(tasks)
    binary = [i for i, name in enumerate(names) if name not in DR_GRADE.outputs]
    assert torch.equal(probabilities[:, binary].argsort(1), logits[:, binary].argsort(1))
    grades = probabilities.sum(1) - probabilities[:, binary].sum(1)
    assert np.allclose(grades, float(DR_GRADE in tasks))


def test_the_method_trains_nothing_and_rebuilds_from_the_configuration_alone(clip, tmp_path):
    method = ZeroShot(SCREENING_TASKS, ZeroShot.parse({"model": str(clip)}), 32)
    assert not method.groups() and not any(p.requires_grad for p in method.parameters())
    shutil.copy(clip / "config.json", tmp_path)
    again = ZeroShot(SCREENING_TASKS, ZeroShot.parse({"model": str(tmp_path)}), 32, fetch=False)
    again.load_state_dict(method.state_dict())
    images = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255
    np.testing.assert_allclose(again(images), zero_shot(clip, SCREENING_TASKS, IMAGES), atol=1e-6)


def test_a_missing_or_partial_model_is_never_replaced(clip, tmp_path):
    with pytest.raises(Unavailable, match="could not be loaded"):
        zero_shot(tmp_path, AMD, IMAGES)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(Unavailable, match="both images and text"):
        zero_shot(tmp_path, AMD, IMAGES)
    shutil.copytree(clip, tmp_path, dirs_exist_ok=True)
    weights = load_file(clip / "model.safetensors")
    del weights["visual_projection.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(Unavailable, match="missing"):
        zero_shot(tmp_path, AMD, IMAGES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": IMAGES / 255}, "uint8"),
        ({"images": IMAGES[:0]}, "uint8"),
        ({"batch_size": 0}, "batch size"),
        ({"descriptions": {"amd": " ".join(DESCRIPTIONS["amd"] * 9)}}, "over 77 tokens"),
        ({"descriptions": {"adm": "drusen"}}, "Did you mean 'amd'"),
    ],
)
def test_bad_input_is_refused(clip, arguments, message):
    with pytest.raises(InputError, match=message):
        zero_shot(clip, AMD, **{"images": IMAGES} | arguments)
