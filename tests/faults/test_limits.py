"""Each stated limit of the readers is met under a cap on memory and time, and so is ten times a usual input."""

import gzip
import io
import json
import resource
import zipfile
from pathlib import Path

import pytest
from formats import job_logs, job_profiles, samples
from support import npudbg

MIB = 1 << 20
GIB = 1 << 30
pytestmark = pytest.mark.slow


def capped(*arguments, status):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (GIB, GIB))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    return npudbg(*arguments, status=status, preexec_fn=cap)


def grown(name, start, size_bytes):
    """Write a file that begins as it should, and whose rest takes no room on the disk."""
    with open(name, "wb") as file:
        file.write(start)
        file.truncate(size_bytes)
    return name


def written(name, data):
    Path(name).write_bytes(data)
    return name


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def communication():
    return next(job_profiles.write_job("job", 2, steps=400).rglob("communication.json")).read_bytes()


SUMMARY = samples.SUMMARY.encode()
PAST_A_LIMIT = {
    "larger than 4 GiB": lambda: grown("s.pickle", samples.snapshot(), 4 * GIB + 1),
    "larger than 8 GiB": lambda: grown("exception_info.1.2.3", samples.dump(), 8 * GIB + 1),
    "larger than 1 GiB": lambda: grown("communication.json", communication(), GIB + 1),
    "more than 16 MiB": lambda: written("t.json", b'[{"ph": "X", "name": "' + b"a" * (17 * MIB)),
    "nested more than 100": lambda: written("t.json", b'[{"ph": "X", "args": ' + b"[" * 10 * MIB),
    "unpacks to more than": lambda: written("t.json.gz", gzip.compress(b"[") + gzip.compress(b" " * 16 * MIB) * 4096),
    "200,000": lambda: written("a.zip", zipped({str(number): b"" for number in range(200_001)})),
    "64": lambda: written("a.zip", zipped({"d/" * 70 + "op_summary.csv": SUMMARY})),
    "archive": lambda: written("a.zip", zipped({"b.zip": zipped({"c.zip": zipped({"op_summary.csv": SUMMARY})})})),
    "header": lambda: written("op_summary.csv", b"a title\n" * 30 + SUMMARY),
}


@pytest.mark.parametrize("cause", PAST_A_LIMIT)
def test_an_input_past_a_limit_is_refused_with_the_cause(cause):
    message = capped("report", PAST_A_LIMIT[cause](), status=2).stderr
    assert cause in message
    assert "Traceback" not in message


def test_a_timeline_of_a_million_events():
    events = samples.events(350_000)
    path = written("trace_view.json", json.dumps(events).encode())
    assert json.loads(capped("report", "--json", path, status=0).stdout)["top_ops"][0]["runs"] == 350_000


def test_the_timeouts_of_ten_thousand_ranks():
    texts = (job_logs.notify_timeout(rank, 77, size=10_240) for rank in range(10_240) if rank != 77)
    path = written("console.log", "".join(texts).encode())
    assert json.loads(capped("dump", "--json", path, status=0).stdout)["dumps"][0]["suspect_ranks"] == [77]


def test_profiles_of_a_thousand_steps():
    job = job_profiles.write_job("job", 8, steps=1000, compute_us=job_profiles.slower({5}, 20_000, 30_000))
    assert json.loads(capped("report", "--json", job, status=0).stdout)["slow_ranks"] == [5]
