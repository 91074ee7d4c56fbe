"""Holds a launcher's SIGTERM back until the rank has met the failure that caused it.

A launcher ends the other ranks a tenth of a second after one has failed. On a card they have reached their next
collective by then, but a simulated rank may not have made one call. So it goes on until it waits, or for a while.
"""

from contextlib import suppress
from time import monotonic

from npudbg.runtime.host.clients.client import Client

_LONGEST_REPRIEVE_S = 10.0


class Terminations:
    def __init__(self) -> None:
        self._due_s: dict[Client, float] = {}

    def add(self, client: Client) -> None:
        """Note that a client has got SIGTERM. A second one is not held back."""
        self._due_s[client] = 0 if client in self._due_s else monotonic() + _LONGEST_REPRIEVE_S

    def carry_out(self, is_idle: bool, one_is_ending: bool) -> None:
        """End the clients that have no reason to go on. With `is_idle`, no thread can run."""
        for client, due_s in list(self._due_s.items()):
            process = client.process
            failed = (one for one in process.cluster.processes if one.is_linked and one.ending and one.row.exit_code)
            follows_a_failure = one_is_ending or any(
                (one.row.end_ns or 0) > (process.row.start_ns or 0) for one in failed
            )
            if is_idle or monotonic() >= due_s or not (process.is_linked and follows_a_failure):
                del self._due_s[client]
                with suppress(OSError):
                    client.connection.send(b"!")
