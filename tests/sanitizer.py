"""Checks of memory and of races, for every kernel that a test runs in Triton's interpreter.

The interpreter runs a grid's programs one after another on raw addresses, so it would let pass a
read beyond a tensor, or two programs that write one place. Here a launch fails if

- an address is not an element of a tensor that the kernel was given;
- an element is written twice, or is read and written by two programs, or is read after it was
  written, since the threads of one program keep no order either.

A masked load with no `other` gives NaN, or a huge integer, as its value is undefined on a card.
Shared memory and the compiler's own code are out of sight; they need compute-sanitizer.
"""

from collections import defaultdict

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

LOAD, STORE = "load", "store"


class Fault(AssertionError):
    pass


class Launch:
    """The accesses of one launch, by the storage that they touch."""

    def __init__(self, arguments):
        self.views, self.accesses, self.clock = defaultdict(list), defaultdict(list), 0
        for tensor in tree_leaves(arguments):
            if isinstance(tensor, torch.Tensor) and tensor.numel():
                storage = tensor.untyped_storage()
                self.views[storage.data_ptr(), storage.nbytes()].append(tensor)

    def note(self, kind, addresses, program):
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        for (start, size), views in self.views.items():
            if start <= low and high < start + size:
                self.clock += 1
                places = (addresses - start).astype(np.int64) // views[0].itemsize
                self.accesses[start, size].append((kind, places, program, self.clock))
                return
        raise Fault(f"program {program} has a {kind} outside every tensor")

    def check(self):
        for (start, size), accesses in self.accesses.items():
            views = self.views[start, size]
            given = np.zeros(size // views[0].itemsize, bool)
            for view in views:
                first = given[view.storage_offset() :]
                np.lib.stride_tricks.as_strided(first, view.shape, view.stride())[...] = True
            if not given[np.concatenate([places for _, places, *_ in accesses])].all():
                raise Fault(f"an access falls between the elements of {describe(views)}")
            if any(kind == STORE for kind, *_ in accesses):
                check_order(accesses, len(given), describe(views))


def describe(views):
    return " or ".join(f"a {tuple(view.shape)} with strides {view.stride()}" for view in views)


def check_order(accesses, count, name):
    stores = [access for access in accesses if access[0] == STORE]
    if np.bincount(np.concatenate([places for _, places, *_ in stores])).max() > 1:
        raise Fault(f"an element of {name} is written twice")
    programs = {program: number for number, (_, _, program, _) in enumerate(accesses)}
    writer, written = np.full(count, -1), np.zeros(count, int)
    for _, places, program, clock in stores:
        writer[places], written[places] = programs[program], clock
    for kind, places, program, clock in accesses:
        if kind == LOAD:
            own = (writer[places] == programs[program]) & (written[places] > clock)
            if not (own | (writer[places] < 0)).all():
                raise Fault(f"program {program} reads an element of {name} that is being written")


def undefined(pointers):
    kind = pointers.get_element_ty()
    dtype = interpreter._get_np_dtype(kind)
    # As the bits of a bfloat16, the largest int16 is a NaN.
    value = np.nan if dtype.kind == "f" else np.iinfo(f"i{dtype.itemsize}").max
    return interpreter.TensorHandle(np.full(pointers.data.shape, value, dtype), kind)


def install():
    executor, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    begin, end = executor._init_args_hst, executor._restore_args_dev
    load, store = builder.create_masked_load, builder.create_masked_store
    launch = None

    def checked_begin(self, *arguments):
        nonlocal launch
        on_host = begin(self, *arguments)
        launch = Launch(on_host)
        return on_host

    def checked_end(self, *arguments):
        nonlocal launch
        finished, launch = launch, None
        finished.check()
        end(self, *arguments)

    def checked_load(self, pointers, mask, other, *rest):
        launch.note(LOAD, pointers.data[mask.data], self.grid_idx)
        return load(self, pointers, mask, undefined(pointers) if other is None else other, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        launch.note(STORE, pointers.data[mask.data], self.grid_idx)
        return store(self, pointers, value, mask, *rest)

    executor._init_args_hst, executor._restore_args_dev = checked_begin, checked_end
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
