"""What the front end keeps for each device that is in use."""

from npudbg.runtime.state.devices import DeviceShare


class Account:
    def __init__(self, share: DeviceShare) -> None:
        assert share.books is not None
        self.share = share
        self.memory = share.device.memory
        self.memory.prefers_own_addresses = True  # So that `data_ptr()` is the address that the trace shows.
        self.keep_history = share.books.keep_history
