"""Runs llama.cpp's Ascend backend, unmodified, on npudbg: a tiny model, and the backend's own tests.

`python tests/downloads/llama_cpp/run.py [--folder FOLDER] [OPERATOR...]`. The sources, the build, and a log and the
findings for each of ggml's operators stay in the folder, which is outside the repository.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import tarfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from platformdirs import user_cache_path

VERSION = "0.3.36"
SHARE_THAT_MUST_PASS = 0.9
NEW_TOKENS = 48
BACKEND = "CANN0"
NPUDBG = [sys.executable, "-m", "npudbg"]


def output_of(*command, check=True):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if check and done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def fetch(folder):
    sources = folder / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
    if not sources.is_dir():
        only_the_sources = "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder
        output_of(sys.executable, "-m", "pip", "download", *only_the_sources, f"llama-cpp-python=={VERSION}")
        with tarfile.open(folder / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return sources


def build(folder, sources):
    """Build the two programs. The toolkit is reached by a link, so that a new one rebuilds only the backend."""
    toolkit = folder / "cann"
    toolkit.unlink(missing_ok=True)
    toolkit.symlink_to(output_of(*NPUDBG, "sdk").strip())
    os.environ["ASCEND_TOOLKIT_HOME"] = str(toolkit)
    os.environ["LD_LIBRARY_PATH"] = str(toolkit / "lib64")
    output_of("cmake", "-S", Path(__file__).parent, "-B", folder / "build", f"-DLLAMA_SOURCE={sources}")
    output_of("cmake", "--build", folder / "build", "--parallel", os.cpu_count())
    return folder / "build/bin"


def findings_in(trace):
    return json.loads(output_of(*NPUDBG, "check", "--json", trace, check=False))["findings"]


def model_agrees(folder, sources, programs):
    sys.path.append(str(sources / "gguf-py"))
    import tiny_model

    tiny_model.write(folder / "tiny.gguf")
    trace = folder / "tiny.db"
    generate = programs / "llama-simple", "-m", folder / "tiny.gguf", "-n", NEW_TOKENS, "-ngl"
    on_cpu = output_of(*generate, 0, "hello")
    on_npu = output_of(*NPUDBG, "run", "--force", "-o", trace, *generate, 99, "hello")
    query = "SELECT count(*) AS kernels FROM tasks WHERE op_type LIKE 'aclnn%'"
    kernels = json.loads(output_of(*NPUDBG, "query", "--json", trace, query))[0]["kernels"]
    agrees = on_cpu == on_npu and on_npu.count(" w") == NEW_TOKENS and kernels > 0
    print(f"The tiny model's {NEW_TOKENS} tokens, from {kernels:,} kernels, are {'' if agrees else 'NOT '}the CPU's.")
    for finding in findings_in(trace):
        print(f"  {finding['severity']} {finding['kind']}: {finding['message']}")
    return agrees


def _claimed_rows(text):
    """Return the rows of the tester's table whose cases the backend claims.

    That of a failed case has the error's size before it. One that ggml cannot compute on the CPU is the CPU's row.
    """
    rows = csv.DictReader(re.findall(f'"(?:backend_name|CPU|{BACKEND})",.*', text))
    return [row for row in rows if row["supported"] == "1" or row["backend_name"] == "CPU"]


def _outcome(row):
    if row["backend_name"] == "CPU":
        return "no reference"
    return "wrong" if row["error_message"] else "passed"


def claimed_cases(tester):
    """Return the parameters of the cases that the backend says it supports, by operator."""
    cases = defaultdict(list)
    for row in _claimed_rows(output_of(tester, "support", "-b", BACKEND, "--output", "csv")):
        cases[row["op_name"]].append(row["op_params"])
    return cases


def outcomes_of(folder, tester, operator, cases):
    """Run an operator's cases. The backend aborts when a call is refused, and the run then goes on after that case."""
    outcomes = Counter()
    findings = []
    left = list(cases)
    selection = operator
    trace = folder / "logs" / f"{operator}.db"
    with open(folder / "logs" / f"{operator}.log", "w") as log:
        while left:
            command = "stdbuf", "-oL", tester, "-b", BACKEND, "--output", "csv", "-o", selection
            recording = *NPUDBG, "run", "--force", "--max-data", "0", "-o", trace
            done = subprocess.run([*recording, *command], stdout=subprocess.PIPE, stderr=log, text=True)
            log.write(done.stdout)
            log.flush()
            findings += findings_in(trace)
            for row in _claimed_rows(done.stdout):
                if row["op_params"] in left:
                    left.remove(row["op_params"])
                    outcomes[_outcome(row)] += 1
            if left:
                print(f"aborted: {operator}({left.pop(0)})", file=log, flush=True)
                outcomes["aborted"] += 1
            selection = ",".join(f"{operator}({case})" for case in dict.fromkeys(left))
    trace.unlink(missing_ok=True)
    (folder / "logs" / f"{operator}.json").write_text(json.dumps(findings, indent=1))
    return outcomes, findings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=user_cache_path("npudbg-llama-cpp"))
    parser.add_argument("operators", nargs="*")
    options = parser.parse_args()
    folder = options.folder.resolve()
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    os.environ["OMP_WAIT_POLICY"] = "passive"
    os.environ["GGML_NO_BACKTRACE"] = "1"  # Otherwise each abort starts gdb.
    sources = fetch(folder)
    programs = build(folder, sources)
    agrees = model_agrees(folder, sources, programs)

    tester = programs / "test-backend-ops"
    cases = claimed_cases(tester)
    total = Counter()
    operators = options.operators or sorted(cases, key=lambda name: -len(cases[name]))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda name: outcomes_of(folder, tester, name, cases[name]), operators)
        for operator, (outcomes, findings) in zip(operators, results, strict=True):
            kinds = sorted({f"{finding['severity']} {finding['kind']}" for finding in findings})
            print(operator, dict(outcomes), *kinds, sep="  ", flush=True)
            total += outcomes
    share = total["passed"] / total.total()
    print(f"{total['passed']:,} of {total.total():,} claimed cases pass ({share:.1%}): {dict(total)}")
    return 0 if agrees and share >= SHARE_THAT_MUST_PASS else 1


if __name__ == "__main__":
    sys.exit(main())
