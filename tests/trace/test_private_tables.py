"""Only npudbg/trace knows the private tables, so that a change of schema touches nothing else."""

import re

from support import ROOT

from npudbg.trace.format import SCHEMA

TABLES = re.findall(r"CREATE (?:TABLE|INDEX) (\w+)", SCHEMA.read_text())
NAMES = "|".join(TABLES)
IN_SQL_OR_QUOTED = re.compile(rf"""\b(?:FROM|JOIN|INTO|UPDATE|TABLE|BY)\s+(?:{NAMES})\b|["'](?:{NAMES})["']""")


def files_that_name_a_table():
    sources = [*ROOT.glob("npudbg/**/*.py"), *ROOT.glob("core/*.pyx")]
    return [path.relative_to(ROOT) for path in sources if IN_SQL_OR_QUOTED.search(path.read_text())]


def test_no_file_outside_the_trace_package_names_a_private_table():
    inside = []
    outside = []
    for path in files_that_name_a_table():
        (inside if path.is_relative_to("npudbg/trace") else outside).append(path)
    assert outside == []
    assert len(inside) > 10, "the search finds nothing, not even where the tables are used"
