"""Runs a compiled model through `acl.mdl` in the test's own process."""

import numpy as np
from support import ok

from npudbg.cli import atc
from npudbg.kernels.tensors import TYPE_NAMES


def convert(*arguments):
    """Run `atc` without a process of its own."""
    atc.command.main([str(argument) for argument in arguments], standalone_mode=False)


class Loaded:
    def __init__(self, acl, path):
        self.acl = acl
        self.id = ok(acl.mdl.load_from_file(str(path)))
        self.desc = acl.mdl.create_desc()
        ok(acl.mdl.get_desc(self.desc, self.id))
        self.inputs, self._sources = self._dataset("input")
        self.outputs, self._targets = self._dataset("output")

    def _dataset(self, side):
        mdl = self.acl.mdl
        dataset = mdl.create_dataset()
        buffers = []
        for index in range(getattr(mdl, f"get_num_{side}s")(self.desc)):
            size = getattr(mdl, f"get_{side}_size_by_index")(self.desc, index)
            buffers.append((ok(self.acl.rt.malloc(size, 0)), size))
            mdl.add_dataset_buffer(dataset, self.acl.create_data_buffer(*buffers[-1]))
        return dataset, buffers

    def run(self, *arrays):
        acl = self.acl
        for (pointer, size), array in zip(self._sources, map(np.ascontiguousarray, arrays), strict=False):
            ok(acl.rt.memcpy(pointer, size, array.ctypes.data, array.nbytes, 1))
        ok(acl.mdl.execute(self.id, self.inputs, self.outputs))
        results = []
        for index, (pointer, _) in enumerate(self._targets):
            shape = ok(acl.mdl.get_cur_output_dims(self.desc, index))["dims"]
            result = np.empty(shape, TYPE_NAMES[acl.mdl.get_output_data_type(self.desc, index)])
            ok(acl.rt.memcpy(result.ctypes.data, result.nbytes, pointer, result.nbytes, 2))
            results.append(result)
        return results
