"""Helpers that the tests share."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np

ROOT = Path(__file__).parent.parent
NPUDBG = str(Path(sys.executable).with_name("npudbg"))
DEPTH = int(os.environ.get("NPUDBG_FUZZ", "1"))
"""Multiplies the rounds of the fuzzers."""
NO_CORPUS = "there is no corpus"
"""The start of the one reason for a skip that `--fail-on-skip` accepts."""
H2D, D2H, D2D = 1, 2, 3
BF16 = np.dtype(ml_dtypes.bfloat16)
ACL_TYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7, "uint32": 8}
ACL_TYPES |= {"int64": 9, "uint64": 10, "float64": 11, "bool": 12, "bfloat16": 27}

PRELUDE = """\
import sys, threading, time
import acl
import numpy as np
from npudbg.demos.pyacl_kit import Tensor, check, download, launch, upload
check(acl.init()); check(acl.rt.set_device(0))
s1, s2 = check(acl.rt.create_stream()), check(acl.rt.create_stream())
"""


def npudbg(*arguments, status=0, **options):
    done = subprocess.run([NPUDBG, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def refused(*arguments, **options):
    """Run a command that must refuse its input, and return its one message."""
    done = npudbg(*arguments, status=2, **options)
    assert done.stdout == ""
    assert done.stderr.startswith("npudbg: "), done.stderr
    assert done.stderr.count("\n") == 1, done.stderr
    return done.stderr


def write_program(folder, source, name="prog.py", prelude=PRELUDE):
    path = Path(folder, name)
    path.write_text(prelude + textwrap.dedent(source).lstrip("\n"))
    return path


def line_of(path, text):
    return next(number for number, row in enumerate(Path(path).read_text().split("\n"), 1) if text in row)


def record(folder, source, *options, name="prog", status=0, arguments=()):
    """Run a program that follows PRELUDE. Returns its trace and the finished process."""
    program, trace = write_program(folder, source, f"{name}.py"), Path(folder, f"{name}.db")
    return trace, npudbg("run", "-o", trace, "--force", *options, program, *arguments, status=status)


def sql(trace, statement):
    from npudbg.trace.reader import Trace

    with Trace(Path(trace)) as reader:
        return list(reader.rows(statement))


def batch(trace, *commands, command="open"):
    lines = [part for text in commands for part in ("-ex", text)]
    return [json.loads(row) for row in npudbg(command, "--batch", "--json", *lines, trace).stdout.splitlines()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def ok(result):
    """Check the `ret` of a pyACL call, and return its other values."""
    *values, ret = result if isinstance(result, tuple) else (None, result)
    assert ret == 0
    return values[0] if len(values) == 1 else tuple(values)


class Card:
    """The `acl` module, with helpers for the steps that every test takes."""

    def __init__(self, acl):
        self.acl = acl
        self.rt = acl.rt

    def stream(self):
        return ok(self.rt.create_stream())

    def upload(self, array):
        data = np.asarray(array).tobytes()
        pointer = ok(self.rt.malloc(max(len(data), 1), 0))
        ok(self.rt.memcpy(pointer, len(data), self.acl.util.bytes_to_ptr(data), len(data), H2D))
        return pointer

    def download(self, pointer, shape, dtype):
        array = np.zeros(shape, dtype)
        ok(self.rt.memcpy(array.ctypes.data, array.nbytes, pointer, array.nbytes, D2H))
        return array

    def describe(self, pointer, like, format=2):
        like = np.asarray(like)
        desc = self.acl.create_tensor_desc(ACL_TYPES[like.dtype.name], list(like.shape), format)
        return desc, self.acl.create_data_buffer(pointer, like.nbytes)

    def attrs(self, **values):
        op = self.acl.op
        attr = op.create_attr()
        for name, value in values.items():
            kind = type(value[0] if isinstance(value, list) and value else value).__name__
            kind = {"str": "string", "list": "int"}.get(kind, kind)
            setter = f"set_attr_list_{kind}" if isinstance(value, list) else f"set_attr_{kind}"
            ok(getattr(op, setter)(attr, name, value))
        return attr

    def execute(self, op_type, inputs, outputs, stream=0, **attrs):
        """Operands are (description, buffer) pairs. Returns `ret`."""
        lists = [[pair[side] for pair in operands] for operands in (inputs, outputs) for side in (0, 1)]
        return self.acl.op.execute_v2(op_type, *lists, self.attrs(**attrs), stream)

    def compute(self, op_type, inputs, like, format=2, **attrs):
        """Run an operator and return its outputs, which are declared like the arrays in `like`."""
        targets = [self.upload(np.zeros_like(array)) for array in like]
        sources = [self.describe(self.upload(array), array, format) for array in inputs]
        ret = self.execute(op_type, sources, list(map(self.describe, targets, like)), **attrs)
        assert ret == 0, self.acl.get_recent_err_msg()
        assert self.rt.synchronize_stream(0) == 0, self.acl.get_recent_err_msg()
        return [
            self.download(pointer, np.shape(array), array.dtype) for pointer, array in zip(targets, like, strict=True)
        ]

    def slow(self, stream, size=1 << 26):
        """Queue a memset that takes about 70 µs for each 64 MiB."""
        pointer = ok(self.rt.malloc(size, 0))
        ok(self.rt.memset_async(pointer, size, 0, size, stream))

    def bad_gather(self, stream):
        table, ids = np.zeros((4, 8), np.float32), np.array([1, 4], np.int32)
        operands = [self.describe(self.upload(array), array) for array in (table, ids, table[:2])]
        return self.execute("Gather", operands[:2], operands[2:], stream)
