"""The contract that every registered method keeps, and the pin on each one's behaviour."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from test_training import OPTIONS, tiny

from retina_lib.data.dataset import Dataset
from retina_lib.data.phantoms import grading_phantoms
from retina_lib.data.tasks import DR_GRADE, Task, output_names
from retina_lib.methods.registry import METHODS, method_class
from retina_lib.training.trainer import fit

PINS = Path(__file__).with_name("method_pins.json")
# These act on unknown labels, which the last batch alone may lack, so their pins span all steps.
AVERAGED = {"boostlu", "caldnr", "hst", "sarb", "sst"}


@pytest.mark.parametrize("task", [DR_GRADE, Task("amd")])
@pytest.mark.parametrize("name", METHODS)
def test_the_contract(name, task):
    kind, outputs = method_class(name), len(output_names([task]))
    method, images = kind([task], kind.parse(OPTIONS[name]), 32), torch.rand(4, 3, 32, 32)
    method.see_labels(torch.eye(outputs))
    method.begin_step(0.9)
    values, groups = method.objectives(images, torch.eye(outputs)[[0] * 4]), method.groups()
    assert all(value.shape == () and value.isfinite() for value in values.values())
    assert groups.keys() <= values.keys()
    owned = [id(p) for group in groups.values() for p in group.parameters]
    assert sorted(owned) == sorted(id(p) for p in method.parameters() if p.requires_grad)

    probabilities = method.eval()(images)
    assert (
        probabilities.shape == (4, outputs) and 0 <= probabilities.min() <= probabilities.max() <= 1
    )
    torch.testing.assert_close(method(images[2:3]), probabilities[2:3])
    copy = kind([task], method.options, 32, fetch=False).eval()
    copy.load_state_dict(method.state_dict())
    assert torch.equal(copy(images), probabilities)


def behaviour(name):
    table = grading_phantoms(20, 32).table
    pixels = torch.randint(
        256, (20, 4, 4, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8
    )
    labels = table.assign(amd=[0, 1, None, 1] * 5)
    tasks = (DR_GRADE,) if name in ("classifier", "clear") else (DR_GRADE, Task("amd"))
    data = Dataset("noise", labels, tasks, pixels.numpy(), "noise")
    rows = 1 if name in AVERAGED else 4
    config = tiny(name, steps=4, validations=rows, select="last", learning_rate=3e-4)
    _, progress = fit(replace(config, mixed_precision=False), data, 0, "cpu")
    return {key: progress.curves[-1][key] for key in progress.curves[-1] if key != "step"}


@pytest.mark.parametrize("name", METHODS)
def test_a_change_of_behaviour_raises_the_revision(name):
    pins, revision, now = (
        json.loads(PINS.read_text())[name],
        str(method_class(name).revision),
        behaviour(name),
    )
    assert revision in pins, f"Add this to {PINS.name} as revision {revision}: {json.dumps(now)}"
    assert now == pytest.approx(pins[revision], rel=2e-3, abs=1e-5), (
        f"{name} trains differently, so its run records are stale. Raise its revision."
    )
