"""The checks of `sanitizer` catch each fault that they are meant for."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


@triton.jit
def copy(source, target, read, write, count):
    lane, program = tl.arange(0, 4), tl.program_id(0)
    values = tl.load(source + program * read + lane, lane < count)
    tl.store(target + program * write + lane, values)


@triton.jit
def reread(source, target):
    lane = tl.arange(0, 4)
    tl.store(source + lane, lane)
    tl.store(target + lane, tl.load(source + 3 - lane))


def test_a_sound_kernel_passes_even_in_place():
    x, out = torch.arange(8.0), torch.zeros(8)
    copy[(2,)](x, x, 4, 4, 4)
    copy[(2,)](x, out, 4, 4, 4)
    assert out.tolist() == [*range(8)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, y: (x, y, 5, 4), "load outside"),
        (lambda x, y: (x, y, 4, -4), "store outside"),
        (lambda x, y: (x[:7], y, 4, 4), "between the elements"),
        (lambda x, y: (x, y, 4, 3), "written twice"),
        (lambda x, y: (x, x, 3, 4), "is being written"),
    ],
)
def test_a_faulty_launch_fails(arguments, message):
    with pytest.raises(Exception, match=message):
        copy[(2,)](*arguments(torch.ones(8), torch.ones(8)), 4)


def test_a_program_may_not_read_what_it_wrote():
    with pytest.raises(AssertionError, match="is being written"):
        reread[(1,)](torch.ones(4), torch.ones(4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_masked_load_is_undefined(dtype):
    out = torch.zeros(4, dtype=dtype)
    copy[(1,)](torch.ones_like(out), out, 0, 0, 3)
    assert out.isnan().tolist() == [False, False, False, True]
