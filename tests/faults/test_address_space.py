"""Runs, replays and inspection under `ulimit -v`, where a device's memory cannot be reserved in one piece."""

import json
import resource

from support import npudbg, write_program

PROGRAM = """
count = 24 << 20  # Each buffer is several of the steps in which address space is reserved.
ones = upload(np.ones(count, np.float16))
total = Tensor((count,), np.float16)
check(acl.rt.memset(total.ptr, 2 * count, 0, 2 * count))
for _ in range(3):
    launch("Add", [total, ones], total, s1)
check(acl.rt.synchronize_stream(s1))
print(np.unique(download(total)))
"""


def limit_address_space():
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))


def test_a_program_runs_replays_and_prints_in_little_address_space(tmp_path):
    def limited(*arguments):
        return npudbg(*arguments, preexec_fn=limit_address_space).stdout

    program = write_program(tmp_path, PROGRAM)
    assert limited("run", "--devices", 8, "-o", "t.db", program) == "[3.]\n"
    assert json.loads(limited("replay", "--json", "t.db"))["identical"]
    printed = limited("open", "--batch", "--json", "-ex", "goto 4", "-ex", "print out0[-2:]", "t.db")
    assert json.loads(printed.splitlines()[-1])["values"] == [2, 2]
