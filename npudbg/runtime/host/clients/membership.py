"""A client's life in the run, from the engine's welcome to its exit."""

import atexit
import gc
import os
import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import NoReturn

from npudbg._core.calls import activate
from npudbg._core.lifeline import die_at_end_of, report_termination, send_status_at_exit
from npudbg.runtime.host import signals, standard_library
from npudbg.runtime.host.clients import client as engine_side
from npudbg.runtime.host.clients import messages
from npudbg.runtime.host.clients.channel import Gone
from npudbg.runtime.host.clients.link import Link
from npudbg.runtime.host.endings import frames_of, plain_exit, summary_of, uncaught_exception
from npudbg.runtime.host.replacing import Replacement, replace_once_imported


class Membership:
    def __init__(self, connection: socket.socket, descriptors: list[int]) -> None:
        self._pid = os.getpid()
        die_at_end_of(connection.fileno())
        send_status_at_exit(connection.fileno())
        if str(getattr(signal.getsignal(signal.SIGTERM), "__module__", "")).startswith(
            "npudbg."
        ):  # A fork of the host.
            with suppress(ValueError):  # Not on the main thread.
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        report_termination()
        self._link = Link(connection, descriptors)
        self._for_life = ExitStack()
        if not standard_library.is_in_virtual_time():  # A forked process has that from its parent.
            self._for_life.enter_context(standard_library.in_virtual_time())
            signals.defer_all()
        self._worker_error: BaseException | None = None
        replace_once_imported(self._for_life, {"multiprocessing.util": self._in_workers})
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self._at_exit)
        os._exit = self._exit
        self._plain_thread_hook = threading.excepthook
        threading.excepthook = self._thread_died
        activate(self._link)

    def _forked(self) -> None:
        """As on a card, a forked process cannot go on with its parent's contexts and memory."""
        self._link.leave_to_parent()
        activate(None)

    def _thread_died(self, death: threading.ExceptHookArgs) -> None:
        if os.getpid() == self._pid and not issubclass(death.exc_type, SystemExit):
            self._link.errands.append((engine_side.thread_died, (self._link, summary_of(death.exc_value))))
        self._plain_thread_hook(death)

    def _note_exception(self, error: BaseException | None) -> None:
        self._link.errands.append(
            (engine_side.begin_to_leave, (self._link, error and summary_of(error), frames_of(error)))
        )

    def _leave(self) -> None:
        with suppress(Gone):
            self._link.call(engine_side.leave, self._link)

    def _at_exit(self) -> None:
        """Run the program's finalisers while the runtime is whole, then let the devices finish its work."""
        if os.getpid() == self._pid:
            self._note_exception(uncaught_exception() or self._worker_error)
            sys.modules.pop("__main__", None)
            gc.collect()
            self._leave()

    def _in_workers(self, module: ModuleType) -> list[Replacement]:
        """See the exception that ends a worker of multiprocessing, which only prints it, and then exits."""
        plain = module._exit_function

        def exit_function(*arguments: object) -> None:
            error = sys.exception()
            while isinstance(error, SystemExit):  # PyTorch's spawn exits while it handles the rank's exception.
                error = error.__context__ if error.code else None
            self._worker_error = self._worker_error or error
            plain(*arguments)

        return [(module, "_exit_function", exit_function)]

    def _exit(self, status: int) -> NoReturn:
        """Stand in for `os._exit`, by which multiprocessing's workers leave."""
        if os.getpid() == self._pid:
            if self._link.caller():
                self._note_exception(self._worker_error)
                self._leave()
            self._link.notify(messages.Exits(status % 256))
        plain_exit(status)
