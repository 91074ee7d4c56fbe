"""The exceptions that npudbg raises on purpose."""


class NpudbgError(Exception):
    """Bad usage or bad input. The message names the cause and the next step."""


class NpuError(NpudbgError):
    """A runtime call failed. `code` is what the real runtime would have returned."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(int(code), message)
        self.code = int(code)
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} (error {self.code})"


class DeadlockError(NpudbgError):
    """No host thread and no task can make progress any more."""


class Cancelled(NpudbgError):
    """The user stopped a query or another long piece of work."""

    def __init__(self) -> None:
        super().__init__("Cancelled.")
