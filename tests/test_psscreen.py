"""MultiHeads, PSScreen V1 and V2, through the method contract."""

import copy
import json
from dataclasses import asdict, fields

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from retina_lib.data.tasks import SCREENING_TASKS, Task
from retina_lib.errors import InputError
from retina_lib.methods.multiheads import MultiHeads
from retina_lib.methods.psscreen_v1 import PSScreenV1
from retina_lib.methods.psscreen_v2 import PSScreenV2
from retina_lib.models import text
from retina_lib.perturb.dsu import DSU

METHODS = [MultiHeads, PSScreenV1, PSScreenV2]
# An untrained teacher makes pseudo labels only at a low tau.
HEAD = {"text_encoder": text.BERT, "neck_width": 16, "attention_width": 8, "tau": 0.55}


def build(cls=PSScreenV2, tasks=SCREENING_TASKS, fetch=True, progress=0.5, **options):
    small = {"backbone": "test_resnet", "pretrained": False} | ({} if cls is MultiHeads else HEAD)
    torch.manual_seed(0)
    method = cls(tasks, cls.parse(small | options), 96, fetch)
    method.begin_step(progress)
    return method


def batch(n=3, outputs=11, size=(96, 96)):
    torch.manual_seed(1)
    targets = torch.randint(-1, 2, (n, outputs)).float()
    targets[:, 0] = torch.tensor([1, 0, 0, 0])[:n]
    return torch.rand(n, 3, *size).contiguous(memory_format=torch.channels_last), targets


def gradients(method, out):
    return {
        name: torch.autograd.grad(
            out[name], group.parameters, retain_graph=True, materialize_grads=True
        )
        for name, group in method.groups().items()
    }


def step(method, images, targets, rate=0.05):
    out = method.objectives(images, targets)
    slopes = gradients(method, out)
    with torch.no_grad():
        for name, group in method.groups().items():
            for parameter, slope in zip(group.parameters, slopes[name], strict=True):
                parameter -= rate * slope
        method.after_step()
    return out


def terms(out):
    return {name.removeprefix("loss_") for name in out if name.startswith("loss_")}


@pytest.mark.parametrize("cls", METHODS)
def test_groups_divide_the_parameters(cls):
    method = build(cls)
    names = {p: name for name, p in method.named_parameters()}
    groups = method.groups()
    assert sorted(names[p] for g in groups.values() for p in g.parameters) == sorted(names.values())
    assert {names[p] for p in groups["model"].fresh} == {
        n for n in names.values() if n.startswith("head.")
    }
    if cls is PSScreenV2:
        assert [names[p] for p in groups["adversary"].parameters] == [
            f"perturbations.{i}.log_ratio" for i in range(4)
        ]
        assert groups["adversary"].learning_rate == 1e-3
    assert cls.parse(json.loads(json.dumps(asdict(method.options)))) == method.options


@pytest.mark.parametrize("moving", ["model", "adversary"])
def test_each_objective_moves_only_its_own_parameters_and_downhill(moving):
    method, (images, targets) = build(), batch()
    before = copy.deepcopy(dict(method.named_parameters()))
    parameters = method.groups()[moving].parameters
    optimiser, trace = torch.optim.Adam(parameters, 1e-2 if moving == "adversary" else 1e-4), []
    method.begin_step(0)
    for _ in range(3):
        torch.manual_seed(2)
        trace.append(method.objectives(images, targets))
        optimiser.zero_grad()
        trace[-1][moving].backward(inputs=parameters)
        optimiser.step()
    moved = {name for name, p in method.named_parameters() if not torch.equal(p, before[name])}
    assert moved == {name for name in before if ("log_ratio" in name) == (moving == "adversary")}
    assert trace[-1][moving] < trace[0][moving]
    if moving == "adversary":
        assert trace[-1]["loss_known"] > trace[0]["loss_known"]
        assert trace[-1]["loss_teacher"] == trace[0]["loss_teacher"]


def test_the_loss_is_equation_24():
    out = build().objectives(*batch())
    weights = {"teacher": 1, "student1": 1, "known": 1, "pseudo": 0.6, "mmd": 0.05, "kl": 1}
    assert terms(out) == set(weights) and all(out[f"loss_{name}"] > 0 for name in weights)
    assert_close(
        out["model"], sum(weight * out[f"loss_{name}"] for name, weight in weights.items())
    )
    assert out["adversary"] == -out["loss_known"]


def test_pseudo_label_shares_count_unknown_entries():
    method, (images, targets) = build(), batch()
    out, guesses = method.objectives(images, targets), method(images)[targets == -1]
    assert_close(out["pseudo_positive"], (guesses > 0.55).float().mean())
    assert_close(out["pseudo_negative"], (guesses < 0.45).float().mean())


@pytest.mark.parametrize("cls", METHODS)
def test_an_unlabelled_output_gets_no_supervised_gradient(cls):
    images, targets = batch()
    targets[:, 3] = -1
    method = build(cls, progress=0)
    method.objectives(images, targets)["model"].backward()
    weight = method.head.weight if cls is MultiHeads else method.head.classifier.weight
    assert torch.equal(weight.grad.any(1), (targets != -1).any(0))


@pytest.mark.parametrize(
    ("cls", "options", "expected", "passes"),
    [
        (PSScreenV2, {"progress": 0.24}, "teacher known mmd kl", (2, 2)),
        (PSScreenV2, {"progress": 0.25}, "teacher student1 known pseudo mmd kl", (2, 3)),
        (PSScreenV2, {"student1": False, "student2": False}, "teacher", (1, 1)),
        (PSScreenV2, {"student2": False}, "teacher student1", (1, 2)),
        (PSScreenV2, {"student1_weight": 0, "mmd_weight": 0}, "teacher known pseudo kl", (2, 2)),
        (
            PSScreenV2,
            {f"{t}_weight": 0 for t in ("known", "pseudo", "mmd", "kl")},
            "teacher student1",
            (1, 2),
        ),
        (PSScreenV1, {}, "teacher pseudo mmd kl", (2, 2)),
        (PSScreenV1, {"progress": 0, "mmd_weight": 0, "kl_weight": 0}, "teacher", (1, 1)),
    ],
)
def test_only_branches_with_a_loss_run(cls, options, expected, passes):
    method = build(cls, **options)
    out, network = step(method, *batch()), method.backbone.network
    assert terms(out) == set(expected.split())
    assert ("adversary" in out) == ("adversary" in method.groups()) == ("known" in terms(out))
    assert (
        network.layer4[0].bn1.num_batches_tracked,
        method.head.norm.num_batches_tracked,
    ) == passes
    if cls is PSScreenV2:
        assert network.layer1[0].bn1.num_batches_tracked == 1


CHANGES = {
    "backbone": "test_convnext",
    "output_stride": 16,
    "normalise": True,
    "text_encoder": "random",
    "descriptions": {"amd": ["glaucoma"]},
    "centre_text": True,
    "pool": False,
    "neck_width": 8,
    "attention_width": 4,
    "tau": 0.6,
    "warmup": 0.9,
    "teacher_weight": 2,
    "pseudo_weight": 2,
    "mmd_weight": 2,
    "kl_weight": 2,
    "per_image": True,
    "balance_normal": True,
    "detach_teacher": True,
    "student_bn_update": False,
    "student1": False,
    "student2": False,
    "student1_weight": 2,
    "known_weight": 2,
    "r": 0.4,
    "min_window": 3,
    "p": 0.5,
    "paired_mask": False,
    "adversary_learning_rate": 0,
    "max_scale": 1,
    "phase_grad": True,
    "noise": "dsu",
    "frozen": True,
    "adapter": "dora",
    "adapter_rank": 2,
}
# These act only on a transformer, and an adapter must do more than freeze it.
BASES = {
    "adapter": {"backbone": "test_vit", "frozen": True},
    "adapter_rank": {"backbone": "test_vit", "adapter": "dora"},
}


def test_every_option_changes_a_step():
    def after_a_step(**options):
        method = build(**options)
        step(method, *batch())
        return torch.cat([t.flatten() for t in method.state_dict().values()])

    assert {f.name for f in fields(PSScreenV2.Options)} == {*CHANGES, "pretrained"}
    usual = after_a_step()
    assert torch.equal(after_a_step(), usual)
    for key, value in CHANGES.items():
        base = BASES.get(key, {})
        before = after_a_step(**base) if base else usual
        assert not torch.equal(after_a_step(**base, **{key: value}), before), key


@pytest.mark.parametrize("cls", [PSScreenV1, PSScreenV2])
def test_running_statistics_can_be_the_teachers_alone(cls):
    method, (images, targets) = build(cls, student_bn_update=False), batch()
    teacher = copy.deepcopy(method)
    for _ in range(2):
        method.objectives(images, targets)
        teacher(images)
    assert_close(method.eval()(images), teacher.eval()(images))


def test_another_perturbation_can_replace_lf_uncert():
    class WithDSU(PSScreenV2):
        def perturbation(self, channels):
            return DSU(p=1)

    method = build(WithDSU)
    out = step(method, *batch())
    assert list(method.groups()) == ["model"] and "adversary" not in out and out["loss_kl"] > 0


@pytest.mark.parametrize("cls", METHODS)
@pytest.mark.parametrize("case", ["one image", "odd sides", "no labels", "one task", "bfloat16"])
def test_awkward_batches_stay_finite(cls, case):
    tasks = [Task("scar")] if case == "one task" else SCREENING_TASKS
    options = {} if cls is MultiHeads else {"text_encoder": "random", "centre_text": True}
    if case == "no labels" and cls is not MultiHeads:
        options["tau"] = 1
    method = build(cls, tasks, **options)
    size = (75, 101) if case == "odd sides" else (64, 64)
    images, targets = batch(1 if case == "one image" else 2, 1 if case == "one task" else 11, size)
    if case == "no labels":
        targets[:] = -1
    with torch.autocast("cpu", enabled=case == "bfloat16"):
        out, probabilities = method.objectives(images, targets), method.eval()(images)
    slopes = [slope for group in gradients(method, out).values() for slope in group]
    assert all(t.isfinite().all() for t in [*out.values(), *slopes, *method.buffers()])
    assert all(value.shape == () and value.dtype == torch.float32 for value in out.values())
    assert (probabilities.shape, probabilities.dtype) == (targets.shape, torch.float32)
    if case == "no labels":
        assert out["model"] == 0.05 * out.get("loss_mmd", 0)


HOST_READS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "index",
    "index_put_",
    "lift_fresh",
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations.append(function.__name__.split(".")[0])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("cls", METHODS)
def test_a_step_could_be_replayed(cls):
    method, (images, targets), records = build(cls), batch(), []
    addresses = [t.data_ptr() for t in method.state_dict().values()]
    for labels in (targets, torch.full_like(targets, -1)):
        with Recorder() as recorder:
            step(method, images, labels)
        records.append(recorder.operations)
    assert records[0] == records[1]
    assert not HOST_READS & set(records[0])
    assert [t.data_ptr() for t in method.state_dict().values()] == addresses


@pytest.mark.parametrize("cls", METHODS)
def test_a_checkpoint_resumes_without_fetching_whatever_the_text_width(cls, monkeypatch):
    monkeypatch.setattr(text, "embed", lambda texts, encoder: torch.rand(len(texts), 20))
    method = build(cls)
    step(method, *batch())
    monkeypatch.delattr(text, "embed")
    monkeypatch.delattr("timm.models._builder.load_pretrained")
    resumed = build(cls, fetch=False, pretrained=True)
    parameters = list(resumed.parameters())
    resumed.load_state_dict(method.state_dict())
    assert all(a is b for a, b in zip(parameters, resumed.parameters(), strict=True))
    assert_close(step(resumed, *batch(4)), step(method, *batch(4)))
    assert_close(resumed.state_dict(), method.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"p": 20},
        {"tau": 0.2},
        {"r": "0.2"},
        {"pool": 2},
        {"student1": "false"},
        {"neck_width": True},
        {"kl_weight": -1},
        {"mmd_weight": float("nan")},
        {"max_scale": 0},
        {"descriptions": ["drusen"]},
        {"min_window": 2.5},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=f"Option {next(iter(options))} must be"):
        PSScreenV2.parse(options)
