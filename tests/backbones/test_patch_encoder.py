import copy

import pytest
import torch

from klink_fast.models.fcstgnn import FCSTGNN
from klink_fast.nn import patch_encoder
from klink_fast.ops.patch_encoder import patch_moments, patch_projection
from klink_fast.reference import fcstgnn as reference
from tests.support import DEVICE, DTYPES, assert_as_accurate, assert_close

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("nan_buffers")]


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr("klink_fast.kernels.patch_encoder.CHUNK", 128)


def operands(count=141, steps=3, inputs=19, units=14, channels=5, width=18):
    x = torch.randn(inputs, count, device=DEVICE).bfloat16().T
    shapes = [(steps, inputs, units), (units, channels), (channels,), (steps, channels, width)]
    return x, [torch.randn(shape) / 3 for shape in shapes]


@pytest.mark.parametrize("dtype", DTYPES)
def test_moments_are_as_accurate_as_plain_pytorch(dtype):
    x, (first, *_) = operands()

    def plain(first):
        u = (x.to(first.dtype) @ first).relu().flatten(0, 1)
        return torch.vstack([u.mean(0), u.T @ u / len(u)])

    def fast(first):
        return torch.vstack(patch_moments(x.to(first.dtype), first))

    assert_as_accurate(fast, plain, [first], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_projection_is_as_accurate_as_plain_pytorch(dtype):
    x, weights = operands()

    def plain(first, second, bias, third):
        y = ((x.to(first.dtype) @ first).relu() @ second + bias).relu()
        return torch.einsum("spc,scw->pw", y, third)

    def fast(*weights):
        return patch_projection(x.to(weights[0].dtype), *weights)

    assert_as_accurate(fast, plain, weights, dtype)


def test_opcheck():
    x, weights = operands(count=5, steps=2)
    weights = [weight.to(DEVICE).requires_grad_() for weight in weights]
    torch.library.opcheck(patch_moments, (x.float(), weights[0]))
    torch.library.opcheck(patch_projection, (x.float(), *weights))


def encoded(model, patches, dtype=None):
    """Z and the encoder's gradients in training, then Z on the new running statistics."""
    with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
        z = model.train().encode(patches)
        later = model.eval().encode(patches)
    cotangent = torch.randn(z.shape, generator=torch.Generator().manual_seed(1)).to(z)
    grads = torch.autograd.grad(
        z, [*model.encoder.parameters(), model.projection.weight], cotangent
    )
    return [z, later, torch.cat([grad.flatten() for grad in grads])]


def twins(length, **options):
    fast = FCSTGNN(1, length, 1, patch_length=length, backend="triton", **options).to(DEVICE)
    plain = reference.FCSTGNN(1, length, 1, **fast.settings).to(DEVICE)
    plain.load_state_dict(fast.state_dict())
    return fast, plain


@pytest.mark.parametrize(("length", "kernel_size"), [(1, 1), (1, 2), (4, 3), (5, 4)])
def test_the_fused_encoder_equals_the_layers(length, kernel_size, monkeypatch):
    monkeypatch.delattr(patch_encoder, "_run_block")
    fast, plain = twins(length, kernel_size=kernel_size, encoder_width=4)
    patches = torch.randn(40, length, device=DEVICE) + 2
    for got, want in zip(
        encoded(fast, patches), encoded(plain.double(), patches.double()), strict=True
    ):
        assert_close(got, want, 1e-4)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_under_autocast_it_is_as_accurate_as_the_layers(dtype):
    fast, plain = twins(5)
    patches = torch.rand(300, 5, device=DEVICE)
    exact = encoded(copy.deepcopy(plain).double(), patches.double())
    usual, ours = encoded(plain, patches, dtype), encoded(fast, patches, dtype)
    for want, theirs, got in zip(exact, usual, ours, strict=True):
        assert (got - want).norm() <= 3 * (theirs - want).norm()


def test_a_missing_reading_is_not_hidden():
    x, weights = operands(count=3)
    x[1, 0] = torch.nan
    z = patch_projection(x, *(weight.to(DEVICE) for weight in weights))
    assert z.isnan().all(1).tolist() == [False, True, False]


def test_dropout_and_input_gradients_take_the_layers():
    fast, _ = twins(5, encoder_dropout=0.5)
    patches = torch.randn(8, 5, device=DEVICE)
    assert not torch.equal(fast.encode(patches), fast.encode(patches))
    fast.eval().encode(patches.requires_grad_()).sum().backward()
    assert patches.grad.abs().sum() > 0


def test_the_model_compiles_whole_around_its_kernels():
    model = FCSTGNN(2, 4, 1, dropout=0.0, backend="triton").to(DEVICE)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    x, weight = torch.randn(3, 2, 4, device=DEVICE), model.encoder[0][0].weight
    got, want = (torch.autograd.grad(each(x).square().sum(), weight) for each in (compiled, model))
    assert_close(got[0], want[0], 1e-4)
