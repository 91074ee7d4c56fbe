"""What the front end keeps for each device that is in use."""

from npudbg.runtime.state.devices import DeviceShare
from npudbg.runtime.state.remote import is_remote


class Account:
    def __init__(self, share: DeviceShare) -> None:
        assert share.books is not None
        self.share = share
        self.memory = share.device.memory
        self.memory.prefers_own_addresses = True  # So that `data_ptr()` is the address that the trace shows.
        self.keep_history = share.books.keep_history
        self._context = share.default_context

    def is_current(self, context: object) -> bool:
        """Return whether this is the device's default context. In a client, a repeated yes costs no round trip."""
        if context is not self._context or not is_remote(context):
            self._context = self.share.default_context
        return context is self._context
