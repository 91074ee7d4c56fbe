"""mstx: marks and ranges, which become spans as those of `acl.prof` do."""

from dataclasses import dataclass

from npudbg.frontends.acl.table import creator, destroyer, lookup
from npudbg.frontends.native.declarations import Header
from npudbg.frontends.native.headers import BASE
from npudbg.runtime.ops import spans
from npudbg.runtime.state.process import HostThread


@dataclass
class _Domain:
    noun = "domain"
    name: str


def _in_domain(me: HostThread, handle: int, message: str) -> str:
    return f"{lookup(me, handle, _Domain).name}: {message}" if handle else message


def _mark(me: HostThread, domain: int, message: str, _: int) -> None:
    spans.mark(me, "mark", _in_domain(me, domain, message))


def _start(me: HostThread, domain: int, message: str, _: int) -> int:
    return spans.start(me, "range", _in_domain(me, domain, message))


MSTX = table = Header("mstx/ms_tools_ext.h", "ms_tools_ext mstx", BASE.path)
table.alias("mstxRangeId", "uint64_t")
table.opaque("mstxDomainRegistration_t")
table.alias("mstxDomainHandle_t", "mstxDomainRegistration_t *")
table.macros("MSTX_", "INVALID_ID=0")
_MESSAGE = "const char *message, aclrtStream stream"
table.call(f"void mstxMarkA({_MESSAGE})", lambda me, *rest: _mark(me, 0, *rest), "local")
table.call(f"mstxRangeId mstxRangeStartA({_MESSAGE})", lambda me, *rest: _start(me, 0, *rest), "local")
table.call("void mstxRangeEnd(mstxRangeId id)", spans.stop, "local")
table.call("mstxDomainHandle_t mstxDomainCreateA(const char *name)", creator(_Domain), "local")
table.call("void mstxDomainDestroy(mstxDomainHandle_t domain)", destroyer(_Domain), "local")
table.call(f"void mstxDomainMarkA(mstxDomainHandle_t domain, {_MESSAGE})", _mark, "local")
table.call(f"mstxRangeId mstxDomainRangeStartA(mstxDomainHandle_t domain, {_MESSAGE})", _start, "local")
table.call(
    "void mstxDomainRangeEnd(mstxDomainHandle_t domain, mstxRangeId id)", lambda me, _, id: spans.stop(me, id), "local"
)
