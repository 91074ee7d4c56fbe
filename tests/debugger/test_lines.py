"""Breakpoints on source lines that launch nothing."""

import pytest
from support import batch, line_of, record, sql, write_program

PROGRAM = """
class Noisy:
    def __repr__(self):
        raise SystemExit("repr was called")

def scale(tensor, factor):
    label = f"times {factor}"  # plain
    return label

def in_thread():
    count = 7
    count += 1  # threaded
    return [count * n for n in range(3)]  # listing

x, noisy = upload(np.arange(4, dtype=np.float32)), Noisy()
launch(  # launching
    "Add", [x, x], x, s1
)
check(acl.rt.synchronize_stream(s1))
# a comment
pointer = x.ptr
for factor in (2, 3):
    name = scale(x, factor)  # calling
thread = threading.Thread(target=in_thread); thread.start(); thread.join()
launch("Relu", [x], x, s1)
print("done")  # printing
"""


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return record(tmp_path_factory.mktemp("lines"), PROGRAM)[0]


def at(trace, text):
    return line_of(trace.with_suffix(".py"), text)


def live(trace, *commands):
    return batch(trace.with_suffix(".py"), *commands, command="debug")


def texts(reply):
    return {variable["name"]: variable["text"] for variable in reply["locals"]}


def test_a_plain_line_stops_each_time_with_its_variables_and_changes_nothing(trace):
    commands = "c", "bt", "print tensor[1:]", "print factor", "rs", "c", "c", "c"
    _, first, stack, tensor, factor, _, again, second, end = live(
        trace, f"break prog.py:{at(trace, '# plain')}", *commands
    )
    assert (first["reason"], first["line"], first["has_run"]) == ("breakpoint", at(trace, "# plain"), False)
    assert set(texts(first)) == {"tensor", "factor"}
    assert [frame["line"] for frame in stack["stack"]] == [at(trace, "# plain"), at(trace, "# calling")]
    assert tensor["values"] == [2, 4, 6]
    assert factor["text"] == "2"
    assert again == first
    assert texts(second)["factor"] == "3"
    assert end["reason"] == "end"
    for view in ("tasks", "api_calls", "findings"):
        assert sql("prog.db", f"SELECT * FROM {view}") == sql(trace, f"SELECT * FROM {view}")


def test_a_line_that_might_launch_stops_after_it_and_one_that_does_at_its_task(trace):
    lines = [f"break prog.py:{at(trace, text)}" for text in ("# launching", "# calling", "# threaded")]
    *_, task, call, pointer, _, threaded = live(trace, *lines, "c", "c", "print pointer as float32", "c", "c")
    assert task["task_id"] == 2
    assert "locals" not in task
    assert call["has_run"]
    assert texts(call)["name"] == "'times 2'"
    assert texts(call)["noisy"] == "<Noisy>"
    assert pointer["values"] == [0, 2, 4, 6]
    assert texts(threaded) == {"count": "7"}


def test_a_comprehension_stops_once(trace):
    _, first, second = live(trace, f"break prog.py:{at(trace, '# listing')}", "c", "c")
    assert texts(first) == {"count": "8"}
    assert second["reason"] == "end"


def test_a_breakpoint_that_can_never_stop_says_so_and_offers_the_nearest_line(trace):
    comment = at(trace, "# a comment")
    [in_live_run] = live(trace, f"break prog.py:{comment}")
    assert f"no code. The nearest that has is prog.py:{comment + 1}" in in_live_run["warning"]
    plain, typo, launching = batch(
        trace, f"b prog.py:{at(trace, '# printing')}", "b porg.py:3", f"b prog.py:{at(trace, 'Relu')}"
    )
    assert f"The nearest that did is prog.py:{at(trace, 'Relu')}" in plain["warning"]
    assert "Did you mean prog.py?" in typo["warning"]
    assert launching["warning"] is None


def test_a_pytorch_tensor_among_the_variables_has_its_values(tmp_path, training):
    source = """
        def halve(x):
            view = x.t()
            return 0  # here
        x = torch.arange(6.0).reshape(2, 3).npu() + 1
        torch.npu.synchronize()
        halve(x)
    """
    program = write_program(tmp_path, source, prelude="import torch, torch_npu\n")
    _, stop, view = batch(program, f"b prog.py:{line_of(program, '# here')}", "c", "p view", command="debug")
    assert texts(stop)["view"] == "Tensor float32[3, 2] on npu:0"
    assert view["values"] == [[1, 4], [2, 5], [3, 6]]
