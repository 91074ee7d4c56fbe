"""Device memory that a framework lends to another process, and keeps until that has done with it.

A loan changes nothing on the device, since all processes of a run have the same addresses. So it is no operation.
"""

from dataclasses import dataclass, field

from npudbg._core.clocks import Clock
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread, Process


@dataclass
class _Loan:
    address: int
    lender: Process
    seen: Clock | None
    """What the lender knew to be over, which is all that a borrower may count on."""
    borrowers: list[Process] = field(default_factory=list)
    holders: list[Process] = field(default_factory=list)
    """The borrowers that have not given it back."""


class _Loans(dict[int, _Loan]):
    """A cluster's open loans, by number."""

    count = 0


class _Borrowed(dict[int, list[_Loan]]):
    """The loans that a process holds, by address."""


def begin_sharing(me: HostThread) -> None:
    """Note that this process and others may now wait for each other's streams, and touch each other's memory."""
    me.process.is_linked = me.process.shares_memory = True


def lend(me: HostThread, address: int) -> int:
    """Return the number of a new loan."""
    begin_sharing(me)
    loans = me.cluster.part(_Loans)
    loans.count += 1
    loans[loans.count] = _Loan(address, me.process, me.seen)
    return loans.count


def borrow(me: HostThread, number: int) -> tuple[int, int]:
    """Return the address of a loan, and the number by which this process knows its device."""
    loan = me.cluster.part(_Loans).get(number)
    if loan is None:
        raise NpuError(Code.PARAM_INVALID, "the shared tensor was given back already, or comes from another run")
    if loan.lender.ending is not None:
        why = f"{loan.lender.title} has ended, and a shared tensor lives only as long as the process that sent it"
        raise NpuError(Code.PARAM_INVALID, why)
    share = me.process.share_at(Place("device", loan.address))
    if share not in me.process.visible:
        raise NpuError(Code.PARAM_INVALID, "the shared tensor lies on a device that this process cannot see")
    begin_sharing(me)
    me.learn(loan.seen)
    loan.borrowers.append(me.process)
    loan.holders.append(me.process)
    me.process.part(_Borrowed).setdefault(loan.address, []).append(loan)
    return loan.address, me.process.visible.index(share)


def give_back(me: HostThread, place: Place) -> bool:
    """End the process's use of memory. Return False if that is not borrowed."""
    held = me.process.part(_Borrowed).get(place.address or 0)
    if not held:
        return False
    held.pop(0).holders.remove(me.process)
    return True


def collect(me: HostThread) -> list[int]:
    """Close the process's loans that no borrower holds or still works on, and return their numbers."""
    loans = me.cluster.part(_Loans)
    closed = [number for number, loan in loans.items() if loan.lender is me.process and _has_come_back(me, loan)]
    for number in closed:
        del loans[number]
    return closed


def _has_come_back(me: HostThread, loan: _Loan) -> bool:
    if not loan.borrowers or any(process.ending is None for process in loan.holders):
        return False
    device = me.cluster.device_at(loan.address)
    contexts = device.contexts.values() if device else ()
    streams = [stream for one in contexts if one.share.process in loan.borrowers for stream in one.streams.values()]
    if any(stream.head() for stream in streams):
        return False
    for stream in streams:
        me.learn(stream.stamp())
    for process in loan.borrowers:
        me.learn(process.seen_at_end)
    return True
