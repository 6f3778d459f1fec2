"""SST, HST, SARB, BoostLU and CALDNR against their definitions, written out as loops."""

import math
from itertools import combinations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_psscreen import HOST_READS, Recorder, batch, gradients, step
from test_training import OPTIONS, fail_at, same_weights, tiny
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

from retina_lib.data.dataset import Dataset
from retina_lib.data.phantoms import grading_phantoms
from retina_lib.data.tasks import DR_GRADE, Task
from retina_lib.losses.contrastive import contrastive
from retina_lib.losses.large_loss import large_loss_bce
from retina_lib.methods.caldnr import MeanScores
from retina_lib.methods.graph import GraphClassifier, co_occurrence
from retina_lib.methods.pairs import PairNetwork, pair_loss
from retina_lib.methods.prototypes import Prototypes
from retina_lib.methods.queues import PositiveQueue
from retina_lib.methods.registry import method_class
from retina_lib.methods.sarb import pick_one
from retina_lib.training.trainer import fit

BASELINES = ["sst", "hst", "sarb", "boostlu", "caldnr"]
seeds, sizes = st.integers(0, 1000), st.integers(1, 6)


def build(name, outputs=4, **options):
    torch.manual_seed(0)
    kind = method_class(name)
    tasks = [Task(f"sign{i}") for i in range(outputs)]
    return kind(tasks, kind.parse(OPTIONS[name] | options), 64)


def draw(seed, images, outputs, width=16):
    torch.manual_seed(seed)
    features = torch.randn(images, outputs, width) + 0.5
    return torch.randn(images, outputs), features, torch.randint(-1, 2, (images, outputs)).float()


def entries(targets):
    return product(*map(range, targets.shape))


def bce(logits, targets):
    pairs = zip(logits.sigmoid().flatten().tolist(), targets.flatten().tolist(), strict=True)
    losses = [-y * math.log(p) - (1 - y) * math.log(1 - p) for p, y in pairs if y != -1]
    return pytest.approx(np.mean(losses or [0]), abs=1e-5)


def mean_cosine(features, bank):
    scores = torch.zeros(features.shape[:2])
    for b, t in entries(scores):
        if len(bank[t]):
            scores[b, t] = cosine_similarity(features[b, t], torch.stack(list(bank[t]))).mean()
    return scores


def primed(name, progress, **options):
    """A method that has seen some positives of all outputs but the last, and those positives."""
    method, (_, features, targets) = build(name, **options), draw(7, 8, 4)
    targets[0], targets[:, 3] = 1, 0
    method.queue.push(features, targets)
    method.begin_step(progress)
    return method, [features[targets[:, t] == 1, t] for t in range(4)]


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize("case", ["one image", "no labels", "one task", "bfloat16", "transformer"])
def test_awkward_batches_stay_finite(name, case):
    outputs = 1 if case == "one task" else 4
    method = build(name, outputs, **({"backbone": "test_vit"} if case == "transformer" else {}))
    images, targets = batch(1 if case == "one image" else 2, outputs, (64, 64))
    if case == "no labels":
        targets[:] = -1
    method.see_labels(targets)
    for progress in (0, 0.5):
        method.begin_step(progress)
        with torch.autocast("cpu", enabled=case == "bfloat16"):
            out = method.objectives(images, targets)
    slopes = gradients(method, out)["model"]
    assert all(t.isfinite().all() for t in [*out.values(), *slopes, *method.buffers()])
    assert all(value.shape == () and value.dtype == torch.float32 for value in out.values())


@pytest.mark.parametrize("name", BASELINES)
def test_a_step_could_be_replayed(name):
    method, (images, targets), records = build(name), batch(3, 4, (64, 64)), {}
    addresses = [t.data_ptr() for t in method.state_dict().values()]
    for progress, labels in zip((0, 0.2, 0.25, 0.9), [targets, -torch.ones(3, 4)] * 2, strict=True):
        phase = method.begin_step(progress)
        with Recorder() as recorder:
            step(method, images, labels, rate=1e-3)
        assert records.setdefault(phase, recorder.operations) == recorder.operations
        assert not HOST_READS & set(recorder.operations)
    assert [t.data_ptr() for t in method.state_dict().values()] == addresses


@pytest.mark.parametrize("name", BASELINES)
def test_a_run_resumes_exactly_between_two_refreshes(name, tmp_path, monkeypatch):
    phantoms = grading_phantoms(20, 32)
    table = phantoms.table.assign(amd=[0, 1, None, 1] * 5)
    data = Dataset("partial", table, (DR_GRADE, Task("amd")), phantoms.pixels, "partial")
    config, path = tiny(name, steps=7, validations=7, select="last"), tmp_path / "run.pt"
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        fail_at(patched, 5)
        fit(config, data, 1, "cpu", path, save_every=0)
    (whole, history), (resumed, progress) = (fit(config, data, 1, "cpu", p) for p in (None, path))
    same_weights(whole, resumed)
    assert progress.curves == history.curves


def test_the_schedules_at_20_epochs():
    sst, caldnr = (build(name, threshold=0.95) for name in ("sst", "caldnr"))
    boostlu, sarb, refreshes = build("boostlu"), build("sarb"), []
    sarb.prototypes.refresh = lambda _: refreshes.append((epoch, i))
    for epoch, i in product(range(20), range(3)):
        for method in (sst, caldnr, boostlu, sarb):
            method.begin_step((3 * epoch + i) / 60)
        fallen = 0.95 - 0.025 * max(0, epoch - 5)
        assert sst.warm == (epoch >= 5)
        assert [t.item() for t in (sst.ramp, sst.threshold, caldnr.floor, boostlu.share)] == (
            pytest.approx(
                [min(1, epoch + i / 3), max(fallen, 0.75), max(fallen, 0.6), 0.002 * epoch]
            )
        )
    assert refreshes == [(5, 0), (10, 0), (15, 0)]


@given(seeds, sizes, sizes)
def test_graph_propagation(seed, images, outputs):
    _, features, targets = draw(seed, images, outputs, 3)
    graph, classifier = torch.zeros(outputs, outputs), GraphClassifier(3, outputs)
    for i, j in entries(graph):
        rows = [float(row[j] == 1) for row in targets if row[i] == 1]
        graph[i, j] = np.mean(rows or [0])
    assert_close(co_occurrence(targets), graph)

    classifier.graph.copy_(graph)
    state = list(features[0])
    for _ in range(3):
        old = list(state)
        for i, h in enumerate(old):
            m = torch.cat([sum(g[i, j] * old[j] for j in range(outputs)) for g in (graph, graph.T)])
            z, g = classifier.gates(torch.cat([m, h])).sigmoid().split(3)
            state[i] = (1 - z) * h + z * classifier.candidate(torch.cat([m, g * h])).tanh()
    hidden = classifier.hidden(torch.cat([torch.stack(state), features[0]], 1)).tanh()
    assert_close(classifier(features)[0], (hidden @ classifier.weight.T).diag() + classifier.bias)


def test_the_graph_is_counted_on_the_training_labels():
    method = build("sarb", 2)
    method.see_labels(torch.tensor([[1.0, 1], [1, -1]]))
    assert method.state_dict()["head.classifier.graph"].tolist() == [[1, 0.5], [1, 1]]


@pytest.mark.parametrize("positives", [0, 2, 3, 9])
def test_the_contrastive_term_keeps_random_and_hard_pairs(positives):
    _, features, _ = draw(0, 12, 2, 3)
    targets, groups = torch.zeros(12, 2), {0: [], 1: [], 2: []}
    targets[:positives, 0], targets[-2:], targets[0, 1] = 1, -1, 1
    for t, (a, b) in product(range(2), combinations(range(10), 2)):
        kind = int(targets[a, t] + targets[b, t])
        cosine = cosine_similarity(features[a, t], features[b, t], dim=0).item()
        groups[kind].append(1 - cosine if kind == 2 else 1 + cosine)
    n = len(groups[2])
    kept = list(groups[2])
    for group in (groups[0], groups[1]):  # a random pair counts as its expected value
        kept += [np.mean(group)] * min(2 * n, len(group)) + sorted(group)[-n:] if n else group
    values = [contrastive(features, targets).item() for _ in range(150)]
    assert np.mean(values) == pytest.approx(np.mean(kept), abs=3 * np.std(values) / 12 + 1e-5)


@given(seeds, sizes, st.lists(st.integers(1, 12), min_size=1, max_size=4))
def test_the_queue_holds_the_latest_positives(seed, length, batches):
    queue, latest = PositiveQueue(3, length, 4), [[], [], []]
    for i, images in enumerate(batches):
        _, features, targets = draw(seed + i, images, 3, 4)
        queue.push(features, targets)
        for t in range(3):
            latest[t] = [*latest[t], *features[targets[:, t] == 1, t]][-length:]
        assert_close(queue.similarity(features), mean_cosine(features, latest))


def test_processes_pool_their_positives(monkeypatch):
    def gather(parts, part):
        for each, scale in zip(parts, (1, 2 if part.ndim == 3 else 1), strict=True):
            each.copy_(scale * part)

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "all_gather", gather)
    queue = PositiveQueue(1, 2, 1)
    queue.push(torch.tensor([[[3.0]], [[5.0]]]), torch.tensor([[1], [0]]))
    assert queue.vectors.flatten().tolist() == [3, 6, 0]


def test_prototypes_are_the_means_of_their_clusters_and_no_more_than_the_positives():
    _, features, _ = draw(0, 40, 4, 2)
    targets, queue, prototypes = torch.ones(40, 4), PositiveQueue(4, 50, 2), Prototypes(4, 5, 2)
    targets[3:, 1], targets[:, 2], features[:, 3] = 0, -1, 1
    queue.push(features, targets)
    prototypes.refresh(queue)
    assert prototypes.filled.tolist() == [5, 3, 0, 1]
    nearest = torch.cdist(features[:, 0], prototypes.vectors[0]).argmin(1)
    means = [features[nearest == k, 0].mean(0) for k in range(5)]
    assert_close(prototypes.vectors[0], torch.stack(means))
    samples = prototypes.sample(60)
    assert_close(samples[:, 1].unique(dim=0), features[:3, 1].unique(dim=0))
    assert not samples[:, 2].any()


def pair_probabilities(network, features):
    found, projected = {}, network.projection(features)
    for b, (i, j) in product(range(len(features)), combinations(range(features.shape[1]), 2)):
        hidden = network.second(network.first(torch.cat([projected[b, i], projected[b, j]])).relu())
        found[b, i, j] = (hidden @ network.weight[i, j] + network.bias[i, j]).sigmoid().item()
    return found


@given(seeds, sizes, st.integers(1, 4))
def test_the_pair_loss(seed, images, outputs):
    _, features, targets = draw(seed, images, outputs, 5)
    network, losses = PairNetwork(5, outputs), []
    for (b, i, j), q in pair_probabilities(network, 30 * features).items():
        present, shifted = targets[b, i] == targets[b, j] == 1, max(q - 0.05, 0)
        losses.append(-(1 - q) * math.log(q) if present else -(shifted**2) * math.log(1 - shifted))
    loss = pair_loss(network(30 * features), targets)
    assert loss.item() == pytest.approx(np.mean(losses or [0]), abs=1e-5)


@pytest.mark.parametrize("name", ["sst", "hst"])
@pytest.mark.parametrize("threshold", [0.2, 0.5])
def test_sst_and_hst_make_positives_of_high_scores(name, threshold):
    method, bank = primed(name, 0.25, threshold=threshold)
    logits, features, targets = draw(1, 12, 4)
    if name == "hst":
        bank = [
            v[:n] for v, n in zip(method.prototypes.vectors, method.prototypes.filled, strict=True)
        ]
    q, within = pair_probabilities(method.pairs, features), torch.zeros(12, 4)
    for b, t in entries(targets):
        partners = [q[b, *sorted((t, u))] for u in range(4) if u != t and targets[b, u] == 1]
        within[b, t] = np.mean(partners or [0])
    across, values = mean_cosine(features, bank), method.extras(logits, features, targets)
    for source, scores in (("within", within), ("across", across)):
        labels = torch.where((targets == -1) & (scores > threshold), 1, targets)
        assert values[f"loss_{source}"].item() == bce(logits, labels)
        assert threshold == 0.5 or 0 < values[f"pseudo_{source}"] < 1
    if name == "hst":
        margins = torch.stack([within, across]) - threshold
        assert values["loss_thresholds"].item() / 0.2 == bce(margins, targets.expand(2, -1, -1))
        pulls = [1 - {1: 1, 0: -1, -1: 0}[targets[e].item()] * across[e] for e in entries(targets)]
        assert values["loss_prototypes"].item() == pytest.approx(0.05 * np.mean(pulls))
        assert torch.autograd.grad(values["loss_thresholds"], method.thresholds)[0].all()


def test_sarb_blends_features_and_targets():
    method, bank = primed("sarb", 0.25, prototypes=1)
    method.shares.data = torch.tensor([0.7, 0.4])
    logits, features, _ = draw(1, 4, 4)
    targets = torch.tensor([[-1.0, 0, 1, -1], [0, 1, 0, -1], [1, -1, 0, 1], [1, 1, -1, 0]])
    values = method.extras(logits, features, targets)

    mixed, soft = features.clone(), targets.clone()
    for b, t in entries(targets):
        if targets[b, t] == -1 and targets[3 - b, t] == 1:
            mixed[b, t], soft[b, t] = 0.7 * features[b, t] + 0.3 * features[3 - b, t], 0.3
    assert values["loss_instance"].item() == bce(method.head.classifier(mixed), soft)

    mixed, soft = features.clone(), targets.clone()
    soft[1] = -1  # its one unknown output has no prototype
    for b, t in [(0, 0), (2, 1), (3, 2)]:
        mixed[b, t], soft[b, t] = 0.4 * features[b, t] + 0.6 * bank[t].mean(0), 0.6
    assert values["loss_prototype"].item() == bce(method.head.classifier(mixed), soft)

    (values["loss_instance"] + values["loss_prototype"]).backward()
    assert method.shares.grad.all()
    with torch.no_grad():
        method.shares.copy_(torch.tensor([-0.1, 1.1]))
        method.after_step()
    assert method.shares.tolist() == [0, 1]


def test_sarb_picks_among_the_unknowns_evenly():
    torch.manual_seed(0)
    picked = pick_one(torch.tensor([True, False, True, True]).expand(3000, 4))
    assert (picked.sum(1) == 1).all()
    assert_close(picked.float().mean(0), torch.tensor([1, 0, 1, 1]) / 3, atol=0.03, rtol=0)


@given(seeds, sizes, sizes, st.integers(0, 60), st.booleans())
def test_the_large_loss_bce(seed, images, outputs, percent, reject):
    logits, _, targets = draw(seed, images, outputs)
    p = logits.double().sigmoid()
    losses = {e: -math.log(p[e] if targets[e] == 1 else 1 - p[e]) for e in entries(targets)}
    unknown = sorted((e for e in losses if targets[e] == -1), key=losses.get, reverse=True)
    for e in unknown[: -(-images * outputs * percent // 100)]:
        losses[e] = 0 if reject else -math.log(p[e])
    loss = large_loss_bce(logits, targets, torch.tensor(percent / 100), reject)
    assert loss.item() == pytest.approx(np.mean(list(losses.values())), abs=1e-5)


def test_boostlu_trains_like_a_boosted_layer_at_ten_times_the_rate():
    method, (images, targets) = build("boostlu"), batch(3, 4, (64, 64))
    plain = torch.nn.Conv2d(method.backbone.width, 4, 1)
    plain.load_state_dict({name: 10 * value for name, value in method.head.state_dict().items()})
    optimiser = torch.optim.Adam(
        [{"params": method.head.parameters()}, {"params": plain.parameters(), "lr": 1e-2}],
        1e-3,
        eps=1e-15,
    )
    last = method.backbone(images).detach()
    for _ in range(3):
        logits = (plain(last) + 4 * plain(last).relu()).mean((2, 3))
        assert_close(method.logits(images), logits, atol=1e-4, rtol=1e-4)
        expected = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, (targets == 1).float()
        )
        optimiser.zero_grad()
        (expected + method.objectives(images, targets)["model"]).backward()
        optimiser.step()


def test_caldnr_blends_two_epochs_of_mean_scores():
    means, seen = MeanScores(1), {}
    for i in range(12):
        (epoch, quarter), (scores, _, _) = divmod(i, 4), draw(i, 3, 1)
        seen.setdefault(epoch, []).append(scores[:, 0].numpy())
        means.begin_step(i / 80)
        result = means.update(scores, torch.tensor([[1], [0], [-1]]))
        last, now = (np.mean(seen.get(e, np.zeros((1, 3))), 0) for e in (epoch - 1, epoch))
        blended = last + (now - last) * quarter / 4
        np.testing.assert_allclose(result[:, 0], [blended[0], blended[1:].mean()], atol=1e-5)


@pytest.mark.parametrize("floor", [0.1, 0.3])
def test_caldnr_rejects_and_discovers_unknowns_only(floor):
    method, bank = primed("caldnr", 0.275, threshold=floor)
    logits, features, targets = draw(1, 40, 4)
    scores, labels = mean_cosine(features + 1, bank), targets.clamp(min=0)
    kept, dice = labels.clone(), torch.rand(40, 4, generator=torch.manual_seed(2))
    for b, t in entries(targets):
        positive = targets[:, t] == 1
        upper = max(scores[positive, t].mean() / 2, floor)  # half-way through the only epoch seen
        lower = (scores[~positive, t].mean() / 2 + upper) / 2
        if targets[b, t] == -1:
            labels[b, t] = float(scores[b, t] >= upper)
            kept[b, t] = -float(dice[b, t] < (scores[b, t] - lower) / max(upper - lower, 1e-6))
    torch.manual_seed(2)
    values = method.extras(logits, features + 1, targets)
    assert values["loss_discovery"].item() == bce(logits, labels)
    assert values["loss_rejection"].item() == bce(logits, kept)
    assert 0 < values["pseudo_positive"] < 1 and 0 < values["rejected"] < 1


@pytest.mark.parametrize("name", ["sst", "hst", "sarb", "caldnr"])
def test_the_loss_is_the_sum_of_its_terms(name):
    method, (images, targets) = build(name), batch(3, 4, (64, 64))
    method.begin_step(0.5)
    values = method.objectives(images, targets)
    assert_close(values["model"], sum(v for key, v in values.items() if key.startswith("loss_")))
    labels = targets.clamp(min=0) if name == "caldnr" else targets
    assert values["loss_bce"].item() == bce(method.read(images).logits, labels)
