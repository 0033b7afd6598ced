"""A CUDA device made of CPU memory, for running the GPU's branches where there is no GPU.

Tensors on it say that they are on "cuda" and follow CUDA's autocast rules, and their values are
real. It refuses what a card refuses: operands on two devices, numpy views, and waits or transfers
during a capture. A graph replays the operators that it recorded, on the same buffers. It knows
nothing of cuDNN, of the allocator, or of streams that run at once.

`install` cannot be undone, so it is for a process of its own.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import torch
import torch._dynamo  # It inspects what `install` replaces, so it comes first.
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from klink_fast.ops import extension
from tests.training.test_capture import Tape

aten = torch.ops.aten
CARD = torch.device("cuda", 0)
TRANSFERS = (aten.copy_.default, aten._to_copy.default, aten._foreach_copy_.default)
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)

state = SimpleNamespace(tape=None, sync_mode=0, generator=torch.Generator(), replays=0, ours=set())


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=CARD
        )
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(twin, self.requires_grad) if hasattr(self, "_is_param") else twin

    def __repr__(self):
        return f"OnCard({self.host})"

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()


class Card(TorchDispatchMode):
    """Catches the factories and transfers, which have no operand on the card to catch them."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


def refuse_as_a_card_would(operator, args, on_host, to_card):
    if operator in TRANSFERS:
        if (state.tape or state.sync_mode) and (on_host or not to_card):
            raise RuntimeError(f"{operator} moves data between the card and the CPU")
    elif any(x.ndim for x in on_host):
        indexes = operator in INDEXING and isinstance(args[0], OnCard)
        if not indexes or state.tape or state.sync_mode:
            raise RuntimeError(f"{operator} has operands on the card and on the CPU")
    if operator.overloadpacket in (aten._fused_adam_, aten._fused_adamw_):
        for four in zip(*args[:4], strict=True):
            strides = [[s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in four]
            if len({x.dtype for x in four}) > 1 or strides.count(strides[0]) < 4:
                raise RuntimeError("fused Adam needs one dtype and one layout")


@contextmanager
def drawing_on_the_card():
    before = torch.get_rng_state()
    torch.set_rng_state(state.generator.get_state())
    yield
    state.generator.set_state(torch.get_rng_state())
    torch.set_rng_state(before)


def dispatch(operator, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    on_host = [x for x in tensors if not isinstance(x, OnCard)]
    from_card, device = len(on_host) < len(tensors), kwargs.get("device")
    to_card = from_card if device is None else device.type == "cuda"
    if not (from_card or to_card):
        return operator(*args, **kwargs)
    refuse_as_a_card_would(operator, args, on_host, to_card)
    if operator.namespace == "klink_fast":
        state.ours.add(operator.overloadpacket.__name__)

    plain_args, plain_kwargs = tree_map_only(OnCard, lambda x: x.host, (args, kwargs))
    if device is not None and to_card:
        plain_kwargs["device"] = torch.device("cpu")
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    watch = state.tape or (Tape() if state.sync_mode else nullcontext())
    with drawing_on_the_card() if draws else nullcontext(), watch:
        result = operator(*plain_args, **plain_kwargs)
    if torch.Tag.inplace_view in operator.tags:
        with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            operator(*args, **kwargs)
    written = {id(getattr(x, "host", x)): x for x in tensors if operator._schema.is_mutable}

    def wrap(x):
        if id(x) in written:
            return written[id(x)]
        return OnCard(x) if to_card else x

    return tree_map_only(torch.Tensor, wrap, result)


class Graph:
    def __init__(self):
        self.tape = Tape()

    def replay(self):
        state.replays += 1
        with _disable_current_modes(), drawing_on_the_card(), torch.no_grad():
            self.tape.replay()


@contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    state.tape = graph.tape
    try:
        yield
    finally:
        state.tape = None


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


def replace_data(parameter, data):
    """`parameter.data = data`, as `Module.to` does it, where the two may differ in class."""
    new = torch.nn.Parameter(data.detach(), parameter.requires_grad)
    parameter.__class__, parameter.__dict__ = type(new), vars(new)
    torch._C._swap_tensor_impl(parameter, new)


def lstm_cell(input_gates, hidden_gates, cell, input_bias, hidden_bias):
    """PyTorch has this cell only for CUDA."""
    enter, forget, new, show = (input_gates + hidden_gates + input_bias + hidden_bias).chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def install(capability=(9, 0)):
    """From now on this process has one card. The Triton kernels need TRITON_INTERPRET=1."""
    stream, default = Mock(spec=torch.cuda.Stream), Mock(spec=torch.Generator)
    default.graphsafe_get_state = lambda: state.generator
    default.graphsafe_set_state = lambda generator: setattr(state, "generator", generator)
    card = SimpleNamespace(name="simulated", total_memory=2**33)
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: state.tape is not None,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda device: nullcontext(),
        get_device_capability=lambda device=None: capability,
        get_device_name=lambda device=None: card.name,
        get_device_properties=lambda device=None: card,
        mem_get_info=lambda device=None: (card.total_memory, card.total_memory),
        synchronize=lambda device=None: None,
        Stream=lambda device=None: stream,
        stream=lambda stream: nullcontext(),
        current_stream=lambda device=None: stream,
        default_generators=(default,),
        CUDAGraph=Graph,
        graph=capturing,
        get_sync_debug_mode=lambda: state.sync_mode,
        set_sync_debug_mode=lambda mode: setattr(state, "sync_mode", mode),
    )
    torch.Generator = Generator
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    extension._target = lambda device: "cpu"
    torch.backends.cudnn.enabled = False
    torch.library.impl("aten::_thnn_fused_lstm_cell", "AutogradCUDA", lstm_cell)

    torch._C._set_only_lift_cpu_tensors(True)
    torch._has_compatible_shallow_copy_type = lambda old, new: True
    torch.nn.Parameter.data = OnCard.data = property(torch.Tensor.detach, replace_data)
    Card().__enter__()


def pytest_configure():
    install()
