"""Executing whole launches on the memory of CPU tensors."""

import itertools
import random
import weakref
from unittest import mock

import numpy as np
import torch

from .memory import GlobalMemory
from .program import Program
from .ptx import parse


class Emulator:
    """The mock GPU's `execute`. Programs run one after another in a shuffled order, and new buffers hold NaN.

    While it is entered, it replaces two of Tensor's methods.
    """

    def __init__(self):
        self._storages = weakref.WeakValueDictionary()  # of every tensor whose address has been asked for
        self._chance = random.Random(0)
        data_ptr, new_empty = torch.Tensor.data_ptr, torch.Tensor.new_empty

        def noted_address(tensor):
            self._storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return data_ptr(tensor)

        def new_nan(*arguments, **options):
            tensor = new_empty(*arguments, **options)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        self._patch = mock.patch.multiple(torch.Tensor, data_ptr=noted_address, new_empty=new_nan)

    def __enter__(self):
        self._patch.start()
        return self

    def __exit__(self, *exception):
        self._patch.stop()

    def __call__(self, launch):
        places = list(itertools.product(*map(range, launch.grid)))
        self._chance.shuffle(places)
        self.run(launch, places)

    def run(self, launch, places, observer=None):
        code = parse(launch.kernel.ptx)
        memory = GlobalMemory({address: storage.nbytes() for address, storage in self._storages.items()})
        common = {"parameters": launch.parameters, "memory": memory, "shared_bytes": launch.kernel.shared_bytes}
        with np.errstate(all="ignore"):
            for number, place in enumerate(places, start=1):
                Program(code, **common, place=place, number=number).run(observer)
