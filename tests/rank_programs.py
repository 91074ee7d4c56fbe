"""What the tests of torch.distributed share."""

import json

from support import ROOT, npudbg

RANKS = ROOT / "tests" / "frontends" / "pytorch" / "ranks"


def torchrun(ranks):
    return f"--devices={ranks}", "torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"


def findings_of(trace):
    return json.loads(npudbg("check", "--json", trace, status=None).stdout)["findings"]


def lines_of(finding):
    return {frame["line"] for site in finding["sites"] for frame in site["stack"]}
