import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from klink_fast.errors import InputError
from klink_fast.models.fcstgnn import FCSTGNN, PAPER_SETTINGS
from klink_fast.models.hagcn import HAGCN
from klink_fast.nn import folding, patch_encoder
from klink_fast.nn.parts import PART_BYTES
from klink_fast.ops import window_attention
from klink_fast.reference import fcstgnn as reference
from tests.backbones.renamed import renamed_oracle
from tests.support import assert_close

KEYS = {
    r"nonlin_map\.conv_block(\d)": lambda found: f"encoder.{int(found[1]) - 1}",
    r"nonlin_map2\.0": "projection",
    r"nonlin_map2\.1": "projection_norm",
    r"positional_encoding\.pe": "positions",
    r"MPNN(\d)": lambda found: f"blocks.{int(found[1]) - 1}",
    r"graph_construction\.mapping": "query",
    r"BN": "input_norm",
    r"MPNN\.theta\.0": "message",
    r"MPNN\.bn1": "output_norm",
    r"fc\.fc4": "output",
    r"fc\.fc(\d)": lambda found: f"head.{2 * int(found[1]) - 2}",
}


@pytest.mark.parametrize("name", ["fcstgnn_rul", "fcstgnn_har", "fcstgnn_ssc"])
def test_the_reference_gives_the_authors_numbers(name):
    oracle = renamed_oracle(name, KEYS)
    arrays, sizes = oracle.arrays, oracle.kwargs
    _, slots, sensors, patch_length = arrays["x"].shape
    for key in ("x", "grad_x"):
        arrays[key] = arrays[key].transpose(1, 2).flatten(2)
    arrays["state/positions"] = arrays["state/positions"][0, :slots]
    model = reference.FCSTGNN(
        sensors,
        slots * patch_length,
        sizes["n_class"],
        patch_length=patch_length,
        encoder="plain" if name == "fcstgnn_rul" else "pooled",
        encoder_width=sizes["lstmhidden_dim"],
        encoder_channels=sizes["lstmout_dim"],
        kernel_size=sizes["conv_kernel"],
        hidden_dim=sizes["hidden_dim"],
        windows=list(zip(sizes["moving_window"], sizes["stride"], strict=True)),
        decay=sizes["decay"],
        pooling=sizes["pooling_choice"],
    )
    oracle.check(model)


@given(
    sensors=st.integers(1, 4),
    length=st.integers(1, 30),
    patch_length=st.integers(1, 12),
    kernel_size=st.integers(1, 3),
    encoder=st.sampled_from(["plain", "pooled"]),
    pooling=st.sampled_from(["mean", "max"]),
    windows=st.sampled_from([[(2, 1), (2, 2)], [(3, 2)], [(1, 1), (4, 3), (2, 2)]]),
    wide=st.booleans(),
    fold=st.booleans(),
)
def test_equals_the_reference(sensors, length, wide, fold, **options):
    torch.manual_seed(0)
    options |= {"encoder_width": 3, "encoder_channels": 2, "hidden_dim": 4, "dropout": 0.0}
    fast = FCSTGNN(sensors, length, 2, **options).double()
    plain = reference.FCSTGNN(sensors, length, 2, **options).double()
    plain.load_state_dict(fast.state_dict())
    x, found = torch.randn(5, sensors, length, dtype=torch.float64), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folding, "LAUNCH_BOUND_CPU", 0 if fold else 2**40)
        if wide:
            patch.setattr(window_attention, "DENSE_NODES", 1)
            patch.setattr("klink_fast.ops.batching.CPU_WHOLE", 0)
            patch.setattr(patch_encoder, "DENSE_ENTRIES", 0)
            patch.setattr(patch_encoder, "LARGE_VALUES", 0)
            patch.setitem(PART_BYTES, "cpu", 1)
        for model in (fast, plain):
            prediction, z = model.forward_with_features(x)
            prediction.square().sum().backward()
            grads = [p.grad for p in model.parameters()]
            with torch.no_grad():
                unrecorded = [model.train(training)(x) for training in (True, False)]
            found.append([prediction, z, model(x), unrecorded, grads, model.state_dict()])
    torch.testing.assert_close(*found, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "shape", "weights"),
    [
        ("FD001", (14, 30, 1), 19_921),
        ("FD002", (14, 50, 1), 28_073),
        # One more window than the authors', so that the second block sees the last patch.
        ("FD003", (14, 50, 1), 592_989 + 14 * 24 * 48),
        ("FD004", (14, 50, 1), 27_293),
        ("HAR", (9, 128, 6), 58_778),
        ("ISRUC", (10, 300, 5), 51_805),
    ],
)
def test_the_papers_settings_have_its_sizes(name, shape, weights):
    model = FCSTGNN(*shape, **PAPER_SETTINGS[name])
    assert sum(p.numel() for p in model.parameters()) == weights
    if name in ("FD002", "HAR"):
        assert FCSTGNN(*shape).settings == model.settings


@pytest.mark.parametrize("shape", [(2, 8), (6, 17_984), (64, 3000), (963, 144), (1345, 270)])
def test_automatic_sizes_stay_modest(shape):
    with torch.device("meta"):
        model = FCSTGNN(*shape, 5)
    assert 2 <= model.slots <= 16
    assert sum(p.numel() for p in model.parameters()) < 3_000_000


def test_a_batch_stays_whole_while_any_norm_takes_its_statistics(monkeypatch):
    model, x = FCSTGNN(3, 20, 2).eval(), torch.randn(4, 3, 20)
    model.projection_norm.train()
    want = model(x)
    monkeypatch.setitem(PART_BYTES, "cpu", 1)
    with torch.no_grad():
        torch.testing.assert_close(model(x), want)


def test_a_hook_sees_the_whole_batch(monkeypatch):
    monkeypatch.setitem(PART_BYTES, "cpu", 1)
    model, seen = FCSTGNN(3, 20, 2).eval(), []
    model.dropout.register_forward_hook(lambda module, given, out: seen.append(len(out)))
    with torch.no_grad():
        model(torch.randn(4, 3, 20))
    assert seen == [4]


def test_a_strided_block_sees_the_last_of_an_odd_number_of_patches():
    model = FCSTGNN(3, 10, 1, patch_length=2, windows=[(2, 2)]).eval()
    x = torch.randn(8, 3, 10, requires_grad=True)
    model(x).sum().backward()
    assert (x.grad.abs().sum((0, 1)) > 0).all()


def test_graph_is_the_attention_within_a_slot():
    model = FCSTGNN(4, 6, 1, patch_length=2, windows=[(2, 1)]).eval()
    x, (block,) = torch.randn(3, 4, 6), model.blocks
    query = block.query(model.features(x) + model.positions[:, None])
    graphs = reference.correlation_graph(block.windows.copies(query).flatten(2, 3)).mean(0)
    middle = (graphs[0, 4:, 4:] + graphs[1, :4, :4]) / 2
    assert_close(model.graph(x), torch.stack([graphs[0, :4, :4], middle, graphs[1, 4:, 4:]]), 1e-5)


def test_a_large_offset_does_not_spoil_the_statistics():
    fast, plain = FCSTGNN(14, 50, 1), reference.FCSTGNN(14, 50, 1).double()
    plain.load_state_dict(fast.state_dict())
    x = torch.randn(40, 14, 50) + 1000
    fast(x), plain(x.double())
    for name, want in plain.encoder.named_buffers():
        assert_close(fast.encoder.get_buffer(name), want, 1e-4, name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patch_length": 0}, "patch_length is 0"),
        ({"hidden_dim": 2.5}, "hidden_dim is 2.5"),
        ({"encoder": "lstm"}, "'plain' or 'pooled'"),
        ({"pooling": "sum"}, "'mean' or 'max'"),
        ({"windows": [2, 2]}, r"\(size, stride\) pairs"),
        ({"windows": 2}, r"\(size, stride\) pairs"),
        ({"windows": [(2, 3)]}, "skip readings"),
        ({"windows": [(2, 0)]}, "stride is 0"),
        ({"decay": -1}, "decay is -1"),
        ({"dropout": 2}, "dropout is 2"),
        ({"kernel_size": 9}, "smaller kernel"),
        ({"backend": "cuda"}, "backend is 'cuda'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        FCSTGNN(14, 50, 1, **options)


class Largest(TorchDispatchMode):
    """The most values in any tensor that an operation returns, inside the library's ops too."""

    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "klink_fast":
            with self:
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        out = func(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(out) if isinstance(x, torch.Tensor)]
        self.values = max([self.values, *sizes])
        return out


@pytest.mark.parametrize("model_class", [FCSTGNN, HAGCN])
def test_memory_grows_linearly_with_the_sensors(model_class):
    def memory(sensors):
        model, saved = model_class(sensors, 4, 1, encoder_width=4, hidden_dim=4), []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.numel()) or x, lambda x: x
        )
        with hooks, Largest() as largest:
            model(torch.randn(1, sensors, 4)).sum().backward()
        return sum(saved), largest.values

    for few, many in zip(memory(300), memory(900), strict=True):
        assert many <= 3.1 * few
