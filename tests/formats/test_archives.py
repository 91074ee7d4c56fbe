"""Packed files read as their content does, and no archive can write outside its folder or fill the disk."""

import bz2
import gzip
import io
import json
import lzma
import random
import stat
import tarfile
import zipfile
from pathlib import Path

import pytest
from corpus import imported, rows
from formats import samples
from support import npudbg

from npudbg.cli.inputs import open_trace
from npudbg.errors import NpudbgError
from npudbg.formats import archives, files
from npudbg.loading.opening import notices

TABLE = samples.SUMMARY.encode()
TASKS = "SELECT name, start_ns, dur_ns, units FROM tasks"
LINK = object()


def zipped(members):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            entry = zipfile.ZipInfo(name)
            if data is LINK:
                entry.external_attr = (stat.S_IFLNK | 0o777) << 16
            archive.writestr(entry, str(Path.cwd()) if data is LINK else data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def tarred(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            if data is LINK:
                entry.type = tarfile.SYMTYPE
                entry.linkname = str(Path.cwd())
                archive.addfile(entry)
            else:
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


PACKERS = {
    "zip": zipped,
    "tar": tarred,
    "tgz": lambda members: gzip.compress(tarred(members)),
    "tar.bz2": lambda members: bz2.compress(tarred(members)),
    "tar.xz": lambda members: lzma.compress(tarred(members), preset=0),
}
zip_and_tgz = pytest.mark.parametrize("suffix", ["zip", "tgz"])


def packed(suffix, members):
    path = Path(f"sent.{suffix}")
    path.write_bytes(PACKERS[suffix](members))
    return path


def clean_tasks():
    Path("clean.csv").write_bytes(TABLE)
    return rows(imported("clean.csv"), TASKS)


@pytest.mark.parametrize("suffix", PACKERS)
def test_an_archive_reads_like_its_folder_whatever_litter_it_has(suffix):
    members = {
        "./性能/op_summary.csv": TABLE,
        "性能/._op_summary.csv": TABLE,
        "性能/.DS_Store": b"\0\0\0\1Bud1",
        "__MACOSX/性能/op_summary.csv": TABLE,
    }
    trace = imported(packed(suffix, members))
    assert rows(trace, TASKS) == clean_tasks()
    assert notices(trace) == []


def test_backslashes_of_windows_separate_folders():
    members = {f"job\\rank{rank}\\op_summary.csv": TABLE for rank in (4, 5)}
    trace = imported(packed("zip", members))
    assert rows(trace, "SELECT rank, count(*) FROM tasks GROUP BY 1") == [(4, 3), (5, 3)]


def test_an_archive_for_each_rank_is_one_job():
    members = {f"rank{rank}.tar.gz": PACKERS["tgz"]({"op_summary.csv": TABLE}) for rank in (1, 0)}
    trace = imported(packed("zip", members))
    assert rows(trace, "SELECT id, rank FROM processes") == [(1, 0), (2, 1)]
    assert rows(trace, "SELECT device, rank, count(*) FROM tasks GROUP BY 1") == [(0, 0, 3), (1, 1, 3)]


def test_an_archive_beside_its_unpacked_files_is_named_and_not_counted_twice():
    Path("op_summary.csv").write_bytes(TABLE)
    packed("zip", {"op_summary.csv": TABLE})
    trace = imported(".")
    assert trace.extent[0] == 3
    assert notices(trace)[0].startswith("sent.zip: skipped: an archive beside other files")


@zip_and_tgz
@pytest.mark.parametrize("name", ["../../../../escaped.csv", "a/../../escaped.csv"])
def test_a_path_that_leads_out_is_refused(suffix, name, tmp_path):
    with pytest.raises(NpudbgError, match="has a member whose path leads out of it"):
        imported(packed(suffix, {name: TABLE}))
    assert [path.name for path in tmp_path.iterdir()] == [f"sent.{suffix}"]


@zip_and_tgz
def test_absolute_paths_and_links_stay_inside(suffix, tmp_path):
    members = {"link": LINK, "link/escaped.txt": b"x", f"{tmp_path}/absolute.csv": TABLE}
    trace = imported(packed(suffix, members))
    assert trace.extent[0] == 3
    assert notices(trace) == ["link: skipped: a link or a device in an archive is not unpacked."]
    assert {path.name for path in tmp_path.iterdir()} == {f"sent.{suffix}", trace.path.name}


@zip_and_tgz
def test_bombs_and_swarms_are_refused(suffix, monkeypatch):
    monkeypatch.setattr(files, "_ALWAYS_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(NpudbgError, match="unpacks to more than 500 times its size"):
        imported(packed(suffix, {f"zeros{number}": bytes(1 << 20) for number in range(8)}))
    monkeypatch.setattr(archives, "MOST_FILES", 10)
    with pytest.raises(NpudbgError, match="holds more than 10 files"):
        imported(packed(suffix, {f"file{number}": b"" for number in range(11)}))


def with_password(data):
    flags = data.index(b"PK\x01\x02") + 8
    return data[:flags] + b"\x01" + data[flags + 1 :]


REFUSED = {
    "is protected by a password": with_password(zipped({"a.csv": TABLE})),
    "is a workbook": zipped({"[Content_Types].xml": b"", "xl/workbook.xml": b""}),
    "is a damaged or incomplete zip archive": zipped({"a.csv": TABLE})[:-30],
    "holds no profile": zipped({"notes.txt": b"hello"}),
    "inside an archive inside an archive": zipped({"a.zip": zipped({"b.zip": zipped({"a.csv": TABLE})})}),
    "cannot be unpacked": tarred({"a": b"", "a/b": b""}),
    "is packed with 7z": b"7z\xbc\xaf\x27\x1c\0\4" + bytes(range(256)),
    "sent/a/b.json is not valid JSON": tarred({"a/b.json": samples.timeline().replace(b'"dur":', b'"dur"')}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_archive_is_refused_with_its_cause(cause):
    Path("sent").write_bytes(REFUSED[cause])
    with pytest.raises(NpudbgError, match=cause):
        imported("sent")


@pytest.mark.parametrize("suffix", ["tar", "tgz"])
def test_a_truncated_archive_gives_what_is_whole_and_says_so(suffix):
    path = packed(suffix, {"op_summary.csv": TABLE, "noise.bin": random.Random(0).randbytes(200_000)})
    path.write_bytes(path.read_bytes()[:100_000])
    trace = imported(path)
    assert rows(trace, TASKS) == clean_tasks()
    assert "the archive is truncated" in notices(trace)[0]


@pytest.mark.parametrize("suffix", ["zip", "tar", "tgz"])
def test_damaged_archives_give_a_trace_or_a_message(suffix):
    rng = random.Random(suffix)
    whole = PACKERS[suffix]({"a/op_summary.csv": TABLE, "a/plog.log": samples.LOG.encode()})
    refused = 0
    for _ in range(60):
        data = bytearray(whole)
        data[rng.randrange(min(len(data), 2000))] = rng.randrange(256)
        Path("sent").write_bytes(data)
        try:
            imported("sent").close()
        except NpudbgError:
            refused += 1
    assert refused > 5


@pytest.mark.parametrize("suffix", ["gz", "zip", "tgz"])
def test_a_packed_trace_opens_under_its_own_name(demo, suffix):
    data = demo("race").read_bytes()
    if suffix == "gz":
        path = Path("race.db.gz")
        path.write_bytes(gzip.compress(data))
    else:
        path = packed(suffix, {"out/race.db": data})
    for _ in ("unpacked", "cached"):
        with open_trace(path) as trace, open_trace(demo("race")) as original:
            assert trace.name_shown == "race.db"
            assert rows(trace, TASKS) == rows(original, TASKS)


def test_a_damaged_packed_trace_is_named_as_it_was_given(demo):
    data = demo("race").read_bytes()
    Path("race.db.gz").write_bytes(gzip.compress(data[: len(data) // 2]))
    with pytest.raises(NpudbgError, match=r"^race\.db\.gz is a damaged trace"):
        open_trace(Path("race.db.gz"))
    with pytest.raises(NpudbgError, match=r"holds several traces: a\.db, b\.db"):
        open_trace(packed("zip", {"a.db": data, "b.db": data}))


def test_commands_take_a_packed_trace(demo):
    path = packed("tgz", {"race.db": demo("race").read_bytes()})
    assert json.loads(npudbg("check", "--json", path, status=1).stdout)["findings"][0]["kind"] == "stream-race"
    with path.open("rb") as piped:
        assert json.loads(npudbg("replay", "-", "--json", stdin=piped).stdout)["identical"]
