"""The pipe timing core against a model that ticks cycle by cycle."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npudbg._core import pipes
from npudbg.kernels.tile import program

WORK, SET, WAIT, BARRIER = program.COPY, program.SET_FLAG, program.WAIT_FLAG, program.BARRIER


def ticking(code):
    """The start and end of each instruction."""
    start, end, queues = {}, {}, {pipe: [] for pipe in range(7)}
    free, done, issued, may_issue = [0] * 7, [0] * 7, 0, 2
    for now in range(2000):
        for _ in range(len(code) + 1):  # Several things can happen in one cycle.
            if issued < len(code) and not queues[0] and now >= max(may_issue, free[0] + 2):
                queues[code[issued][0]].append(issued)
                issued, may_issue = issued + 1, now + 2
            for pipe, queue in queues.items():
                if not queue or now < free[pipe]:
                    continue
                _, kind, cycles, latency, partner = code[i := queue[0]]
                start.setdefault(i, now)
                if kind == WORK:
                    free[pipe] = now + cycles
                    end[i] = done[pipe] = max(now + cycles + latency, done[pipe])
                elif kind == SET:
                    start[i] = max(now, done[pipe])
                    end[i] = start[i] + 1
                elif (
                    end.get(partner, now + 1) <= now
                    if kind == WAIT
                    else (not any(queues[p] for p in range(1, 7)) and now >= max(free[1:] + done[1:]))
                ):
                    end[i] = free[pipe] = now
                else:
                    continue
                queue.pop(0)
        if len(end) == len(code):
            break
    return {i: (start[i], end[i]) for i in end}


@st.composite
def programs(draw):
    row = st.tuples(
        st.integers(0, 3), st.sampled_from([WORK, WORK, SET, WAIT, BARRIER]), st.integers(1, 30), st.integers(0, 20)
    )
    code = [
        [0 if kind == BARRIER else pipe, kind, n, lag, -1]
        for pipe, kind, n, lag in draw(st.lists(row, min_size=1, max_size=14))
    ]
    sets = [i for i, one in enumerate(code) if one[1] == SET]
    for one in code:
        one[4] = draw(st.sampled_from(sets)) if one[1] == WAIT and sets else -1
    return code


def timed(code):
    times, seen = np.empty((len(code), 3), np.int64), np.full((len(code), 7), -1, np.int32)
    table = np.zeros((len(code), len(program.COLUMNS)), np.int64)
    table[:, [program.PIPE, program.OP, program.CYCLES, program.LATENCY, program.PARTNER]] = code
    pipes.run(table, [0], 0, times, seen)
    return times, seen


@settings(max_examples=120)
@given(programs())
def test_times_agree_with_the_ticking_model(code):
    times, seen = timed(code)
    assert {i: (start, end) for i, (_, start, end) in enumerate(times.tolist()) if end >= 0} == ticking(code)
    for i in [i for i, one in enumerate(code) if one[1] == WORK and times[i, 2] >= 0]:
        before = [
            j for j, one in enumerate(code) if one[1] == WORK and 0 != one[0] != code[i][0] and j <= seen[i, one[0]]
        ]
        assert all(times[j, 2] <= times[i, 1] for j in before)


@pytest.mark.parametrize("row", [[7, WORK, 1, 0, -1], [1, WORK, -1, 0, -1], [1, WAIT, 0, 0, 5]])
def test_impossible_rows_are_refused(row):
    with pytest.raises(ValueError, match="instruction 0"):
        timed([row])
