import copy
import dataclasses
import json
import math
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from klink_fast.errors import InputError
from klink_fast.knowledge import Knowledge
from klink_fast.models.alignment import ALIGNMENTS, Alignment
from klink_fast.models.fcstgnn import FCSTGNN
from klink_fast.models.hagcn import HAGCN
from klink_fast.models.hiercorrpool import HierCorrPool
from klink_fast.models.klink import KLink, feature_shape
from klink_fast.models.todynet import TodyNet
from klink_fast.reference import klink as reference
from klink_fast.reference.graph import topk_adjacency
from tests.support import DEVICE, assert_close

FORMS = ["bounded", "printed"]


class Patches(nn.Module):
    """A user's own backbone: patches of 4 steps, 6 channels, 3 outputs."""

    def __init__(self):
        super().__init__()
        self.encode, self.head = nn.Linear(4, 6), nn.Linear(6, 3)

    def forward_with_features(self, x):
        z = self.encode(x.unflatten(2, (-1, 4)).transpose(1, 2))
        return self.head(z.mean((1, 2))), z

    def forward(self, x):
        return self.forward_with_features(x)[0]


class WithGraphAndPenalty(Patches):
    def __init__(self, slots, sensors):
        super().__init__()
        self.embeddings = nn.Parameter(torch.randn(2, slots, sensors))

    def edge_embeddings(self):
        return self.embeddings.unbind()

    def forward_with_penalty(self, x):
        return *self.forward_with_features(x), self.head.weight.square().sum()


def random_knowledge(slots, sensors, labels=3):
    return Knowledge(torch.randn(slots, sensors, 10), torch.randn(labels, 10))


def klink(backbone, x, alignment="default", **options):
    knowledge = random_knowledge(*feature_shape(backbone, x)[:2])
    return KLink(backbone, knowledge, alignment, example=x, **options)


def loss_and_gradients(model, x, labels):
    prediction, added = model.forward_with_loss(x, labels)
    loss = cross_entropy(prediction, labels) + added
    return [loss, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]


def assert_matches_reference(form, cases, slots, sensors, dtype, tolerance, backend="auto"):
    x = torch.randn(cases, sensors, 4 * slots).to(DEVICE, dtype)
    labels = torch.randint(3, (cases,), device=DEVICE)
    backbone = WithGraphAndPenalty(slots, sensors).to(x)
    knowledge = random_knowledge(slots, sensors, labels=4)
    model = KLink(backbone, knowledge, {"form": form}, example=x, backend=backend)
    twin = reference.KLink(copy.deepcopy(backbone), knowledge, 6, form=form).to(
        DEVICE, torch.float64
    )
    twin.load_state_dict(model.state_dict())
    pairs = loss_and_gradients(model, x, labels), loss_and_gradients(twin, x.double(), labels)
    got, want = (torch.cat([value.flatten() for value in values]) for values in pairs)
    assert_close(got, want, tolerance)


@given(
    form=st.sampled_from(FORMS),
    cases=st.integers(1, 7),
    slots=st.integers(1, 3),
    sensors=st.sampled_from([1, 2, 5, 70]),
)
def test_matches_the_reference(form, cases, slots, sensors):
    torch.manual_seed(cases)
    assert_matches_reference(form, cases, slots, sensors, torch.float64, 1e-11)


@pytest.mark.triton
@pytest.mark.parametrize("form", FORMS)
def test_matches_the_reference_on_the_kernels(form):
    assert_matches_reference(form, 3, 2, 5, torch.float32, 1e-5, "triton")


def test_at_the_papers_shape_the_losses_are_the_papers_sums():
    x, labels = torch.randn(100, 14, 40).double(), torch.arange(100)
    model = KLink(Patches().double(), random_knowledge(10, 14, 100), example=x)
    raw = model.backbone.forward_with_features(x)[1]
    z, p, g, r = (
        normalize(v, dim=-1) for v in (raw, model.sensors(), model.labels(), model.readout(raw))
    )
    nodes = torch.cat([p.expand(100, -1, -1, -1), g[:, None, None].expand(-1, 10, 14, -1)], -1)
    sensor = -(z @ p.mT / 0.1).log_softmax(-1).diagonal(dim1=2, dim2=3).mean(2).sum()
    edge = (z @ z.mT - nodes @ nodes.mT / 2).square().sum() / (2 * 14**2)
    label = cross_entropy(r @ g.T / 0.1, labels)
    want = {"label": 1e-2 * label, "sensor": 1e-4 * sensor, "edge": 1e-3 * edge}
    torch.testing.assert_close(model.losses(raw, labels), want)


@pytest.mark.parametrize(("cases", "slots", "sensors"), [(100, 10, 14), (4, 1, 3), (16, 2, 300)])
def test_a_weight_means_the_same_at_any_size(cases, slots, sensors):
    """Features that say nothing cost the same, whatever their shape."""
    x, knowledge = torch.randn(1, sensors, 4 * slots), random_knowledge(slots, sensors, cases)
    model = KLink(Patches(), knowledge, example=x)
    nn.init.zeros_(model.readout.map.bias)
    nn.init.zeros_(model.sensors.map.weight)
    losses = model.losses(torch.zeros(cases, slots, sensors, 6), torch.arange(cases))
    want = {"label": 1e-2 * math.log(100), "sensor": 0.1 * math.log(14), "edge": 0.5}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(want, rel=1e-5)


ALL = {"sensor", "label", "edge", "graph"}
LEFT_OUT = {
    "none": ALL,
    "no-node": {"sensor", "label"},
    "no-sensor": {"sensor"},
    "no-label": {"label"},
    "no-edge": {"edge", "graph"},
}


@pytest.mark.parametrize("name", ALIGNMENTS)
def test_each_named_setting_keeps_its_losses_and_no_idle_weights(name, tiny_model):
    x, labels = torch.randn(4, 3, 8), torch.tensor([0, 1, 1, 2])
    model = KLink.from_prompts(
        WithGraphAndPenalty(2, 3),
        x,
        task="task",
        sensor_names=["heat", "fan speed", "flow"],
        label_texts=["walk", "run", "sit"],
        alignment=name,
        text_encoder="never/loaded" if name in ("none", "random-vectors") else tiny_model("gpt2"),
    )
    z = model.backbone.forward_with_features(x)[1]
    assert model.losses(z, labels).keys() == ALL - LEFT_OUT.get(name, set())
    model(x, labels)[1].backward()
    for key, parameter in model.named_parameters():
        assert key.startswith("backbone") or parameter.grad.any(), key
    assert (
        Alignment.of(json.loads(json.dumps(dataclasses.asdict(model.alignment)))) == model.alignment
    )


def test_a_frozen_target_has_no_weights_and_keeps_the_knowledge():
    sensors = torch.randn(2, 5, 4) @ torch.randn(4, 10)
    model = KLink(
        Patches(),
        Knowledge(sensors, torch.randn(3, 10)),
        "frozen-target",
        example=torch.randn(1, 5, 8),
    )
    assert not [*model.sensors.parameters(), *model.labels.parameters()]
    unit = normalize(sensors, dim=-1)
    torch.testing.assert_close(model.knowledge_graph(), unit @ unit.mT)


@pytest.mark.parametrize("kind", [FCSTGNN, TodyNet, HierCorrPool, HAGCN])
def test_every_backbone_trains_under_autocast_and_predicts_as_it_would_alone(kind):
    x, labels = torch.randn(4, 5, 37, device=DEVICE), torch.tensor([0, 1, 1, 2], device=DEVICE)
    backbone = kind(5, 37, 3).to(DEVICE)
    before = copy.deepcopy(backbone.state_dict())
    model = klink(backbone, x)
    assert all(module.training for module in backbone.modules())
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    with torch.autocast(DEVICE, torch.bfloat16):
        _, added = model.forward_with_loss(x, labels)
    added.backward()
    assert added.dtype == torch.float32
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    model.eval()
    assert torch.equal(model(x), backbone(x))
    torch.testing.assert_close(model.forward_with_loss(x, labels.flip(0))[0], model(x))


def test_knowledge_changes_which_edges_todynet_picks():
    """Four of twelve sensors are alike. With the default weights, the edges move among them."""
    sensors = torch.eye(12)
    sensors[:4] = sensors[0]
    knowledge = Knowledge(sensors.expand(2, -1, -1), torch.eye(2, 12))
    x, labels = torch.randn(8, 12, 8), torch.arange(8) % 2

    def edges_among_the_four(alignment):
        torch.manual_seed(0)
        backbone = TodyNet(12, 8, 2, widths=(16,), kernel_sizes=(3,), slots=2)
        model = KLink(backbone, knowledge, alignment, example=x)
        optimiser = torch.optim.Adam(model.parameters(), 0.03)
        for _ in range(150):
            prediction, added = model(x, labels)
            optimiser.zero_grad()
            (cross_entropy(prediction, labels) + added).backward()
            optimiser.step()
        return topk_adjacency(*backbone.edge_embeddings(), 12)[:, :4, :4].count_nonzero()

    assert edges_among_the_four("no-edge") <= 8
    assert edges_among_the_four("default") >= 16


def test_the_readout_stays_small_at_1345_sensors():
    model = klink(Patches(), torch.randn(1, 1345, 16))
    assert sum(p.numel() for p in model.readout.parameters()) < 10 * 4 * 1345


def test_a_training_step_reads_nothing_back_and_compiles():
    x, labels = torch.randn(4, 5, 8), torch.tensor([0, 1, 1, 2])
    model = klink(WithGraphAndPenalty(2, 5), x)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, labels), model(x, labels))
    # A tensor on the meta device has no values to read.
    assert loss_and_gradients(model.to("meta"), x.to("meta"), labels.to("meta"))[0].is_meta


def joined_batch(form):
    torch.manual_seed(0)
    x, labels = torch.randn(7, 5, 8).double(), torch.tensor([0, 1, 1, 0, 2, 2, 1])
    return klink(WithGraphAndPenalty(2, 5).double(), x, {"form": form}), x, labels


def one_of_two_processes(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for form in FORMS:
        model, x, labels = joined_batch(form)
        want = loss_and_gradients(copy.deepcopy(model).eval(), x, labels)
        share = slice(5, None) if rank else slice(5)
        for got, joined in zip(
            loss_and_gradients(model, x[share], labels[share]), want, strict=True
        ):
            got = got.detach() * len(x[share]) / len(x)
            dist.all_reduce(got)
            assert_close(got, joined, 1e-12)
    dist.destroy_process_group()


def test_two_processes_with_uneven_batches_equal_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(one_of_two_processes, (tmp_path,), nprocs=2)


class FlatFeatures(Patches):
    def forward_with_features(self, x):
        return x, x


X = torch.zeros(2, 3, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: klink(nn.Linear(8, 2), X), "Linear has no forward_with_features"),
        (lambda: klink(FlatFeatures(), X), r"features of shape \(1, 3, 8\)"),
        (lambda: KLink(Patches(), random_knowledge(2, 4), example=X), r"3 sensors.*\(2, 4\)"),
        (lambda: klink(Patches(), X)(X, torch.zeros(3).long()), "each of the 2 cases"),
        (lambda: klink(Patches(), X)(X, np.zeros(2, int)), "ndarray, not a tensor"),
        (lambda: klink(Patches(), X)(X[..., :4], torch.zeros(2).long()), r"were \(2, 3, 6\)"),
        (lambda: klink(Patches(), X, "bounded"), "must be one of default, printed"),
        (lambda: klink(Patches(), X, {"tau": 1}), "keys among form"),
        (lambda: klink(Patches(), X, "none").knowledge_graph(), "no knowledge graph"),
        (lambda: Alignment(pooling="max"), "pooling is 'max'"),
        (lambda: Alignment(edge_weight=-1), "edge_weight is -1"),
        (lambda: Alignment(label_weight=math.nan), "label_weight is nan"),
        (lambda: Alignment(temperature=0), "temperature is 0"),
        (
            lambda: KLink.from_prompts(Patches(), X, sensor_names=["a", "b"], label_texts=["c"]),
            "2 names, but there are 3 sensors",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_weights_from_a_numpy_sweep_are_plain_numbers():
    assert json.dumps(Alignment(edge_weight=np.float32(0.5)).edge_weight) == "0.5"
