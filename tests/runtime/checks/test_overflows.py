"""Inf and NaN in ONNX models: reported where they begin if they reach an output, and not if the model drops them."""

import numpy as np
import pytest
from onnx_models import Net
from support import ok, sql

X = np.float16([[0, 1, 2, 3]])
INF_WEIGHT = np.float16([[1, np.inf, 1, 1]])
MASK = np.float16([[0, 0, -np.inf, -np.inf]])
ZERO = np.float16([0])

REPORTED = {
    "inf weight": (lambda net: net.Relu(net.Add("x", INF_WEIGHT)), "Add", "no kernel computed, from in1"),
    "overflow": (lambda net: net.Relu(net.Mul("x", np.float16([30000]))), "Mul", "finite inputs"),
    "logarithm": (lambda net: net.Mul(net.Log("x"), "x"), "Log", "from a zero"),
    "division": (lambda net: net.Sqrt(net.Div(np.float16([1]), "x")), "Div", "from a zero"),
}
QUIET = {
    "mask": lambda net: net.Softmax(net.Add("x", MASK)),
    "masked output": lambda net: net.Add("x", MASK),
    "selected mask": lambda net: net.Softmax(net.Where(net.Greater("x", ZERO), "x", np.float16([-np.inf]))),
}


def overflows_of(card, build):
    net = Net(x=("float16", X.shape))
    model = ok(card.acl.mdl.load_from_file(str(net.save("m.onnx", build(net)))))
    datasets = [card.acl.mdl.create_dataset() for _ in range(2)]
    for dataset in datasets:
        ok(card.acl.mdl.add_dataset_buffer(dataset, card.describe(card.upload(X), X)[1]))
    ok(card.acl.mdl.execute(model, *datasets))
    return [message for (message,) in sql(card.finish(), "SELECT message FROM findings WHERE kind = 'overflow'")]


@pytest.mark.parametrize("chip", ["910B3", "310P3"])
@pytest.mark.parametrize("case", REPORTED)
def test_it_is_reported_once_where_it_begins(boot, chip, case):
    build, op_type, words = REPORTED[case]
    (message,) = overflows_of(boot(chip=chip), build)
    assert op_type in message.split(" on stream")[0]
    assert words in message


@pytest.mark.parametrize("chip", ["910B3", "310P3"])
@pytest.mark.parametrize("case", QUIET)
def test_masks_are_quiet(boot, chip, case):
    assert overflows_of(boot(chip=chip), QUIET[case]) == []


def test_a_logarithm_of_zero_that_is_selected_away_is_quiet(card):
    assert overflows_of(card, lambda net: net.Where(net.Greater("x", ZERO), net.Log("x"), "x")) == []


def test_a_row_that_is_all_masked_is_reported(card):
    (message,) = overflows_of(card, lambda net: net.Softmax(net.Add("x", np.full_like(X, -np.inf))))
    assert "turns the -Inf of a mask into NaN" in message
