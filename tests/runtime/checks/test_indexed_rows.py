"""A gather or a slice touches only the rows that it names. Another stream writes row 2 of its table meanwhile."""

import numpy as np
import pytest
from onnx_models import Net
from support import ok, sql

TABLE = np.ones((8, 16), np.float32)
ROW_BYTES = TABLE[0].nbytes


def findings(card):
    return sql(card.finish(), "SELECT kind, severity FROM findings WHERE kind != 'leak'")


def operand(card, array):
    return card.describe(card.upload(array), array)


def run_operator(card, table, op_type, extra_inputs, output, **attrs):
    inputs = [card.describe(table, TABLE), *(operand(card, np.int32(values)) for values in extra_inputs)]
    ok(card.execute(op_type, inputs, [operand(card, output)], card.stream(), **attrs))


def run_node(card, table, op_type, indices, output):
    net = Net(table=("float32", TABLE.shape))
    model = ok(card.acl.mdl.load_from_file(str(net.save("m.onnx", getattr(net, op_type)("table", indices)))))
    datasets = [card.acl.mdl.create_dataset() for _ in range(2)]
    buffers = card.describe(table, TABLE)[1], operand(card, output)[1]
    for dataset, buffer in zip(datasets, buffers, strict=True):
        ok(card.acl.mdl.add_dataset_buffer(dataset, buffer))
    ok(card.acl.mdl.execute_async(model, *datasets, card.stream()))


READERS = {
    "Gather": lambda card, table, row: run_operator(card, table, "Gather", [[7, row]], TABLE[:2]),
    "GatherV2": lambda card, table, row: run_operator(card, table, "GatherV2", [[row], [0]], TABLE[:1]),
    "Slice": lambda card, table, row: run_operator(card, table, "Slice", [[row, 4], [1, 2]], TABLE[:1, :2]),
    "SliceD": lambda card, table, row: run_operator(
        card, table, "SliceD", [], TABLE[:1], offsets=[row, 0], size=[1, 16]
    ),
    "onnx Gather": lambda card, table, row: run_node(card, table, "Gather", [row - 8], TABLE[:1]),
    "GatherElements": lambda card, table, row: run_node(card, table, "GatherElements", [[row] * 16], TABLE[:1]),
    "GatherND": lambda card, table, row: run_node(card, table, "GatherND", [[row, 3]], TABLE[0, :1]),
}


def race_for(card, reader, row):
    table = card.upload(TABLE)
    ok(card.rt.memset_async(table + 2 * ROW_BYTES, ROW_BYTES, 0, ROW_BYTES, card.stream()))
    READERS[reader](card, table, row)
    ok(card.rt.synchronize_device())
    return findings(card)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("row", "found"), [(2, [("stream-race", "error")]), (1, []), (3, [])])
def test_only_the_same_row_races(card, reader, row, found):
    assert race_for(card, reader, row) == found


@pytest.mark.parametrize(
    ("reader", "row", "found"),
    [("Gather", 1, [("stream-race", "warning")]), ("SliceD", 1, []), ("SliceD", 2, [("stream-race", "error")])],
)
def test_without_values_a_race_that_depends_on_indices_is_a_warning(boot, reader, row, found):
    assert race_for(boot(timing_only=True), reader, row) == found


def test_without_values_a_write_of_the_whole_table_is_still_an_error(boot):
    card = boot(timing_only=True)
    table = card.upload(TABLE)
    ok(card.rt.memset_async(table, TABLE.nbytes, 0, TABLE.nbytes, card.stream()))
    READERS["Gather"](card, table, 1)
    assert findings(card) == [("stream-race", "error")]


@pytest.mark.parametrize(("row", "found"), [(2, []), (3, [("uninitialized-read", "error")])])
def test_a_named_row_must_have_been_written(card, row, found):
    table = ok(card.rt.malloc(TABLE.nbytes, 0))
    ok(card.rt.memset(table + 2 * ROW_BYTES, ROW_BYTES, 0, ROW_BYTES))
    READERS["GatherV2"](card, table, row)
    assert findings(card) == found
