"""What the user typed before, kept between runs."""

import json
from contextlib import suppress

from npudbg.folders import state_folder

_MOST = 200


class History:
    """A list of entries, newest first. A folder that cannot be written only means that nothing is kept."""

    def __init__(self, name: str) -> None:
        self._path = state_folder() / f"{name}-history.json"
        self.entries: list[str] = []
        with suppress(OSError, ValueError, TypeError):
            self.entries = [entry for entry in json.loads(self._path.read_bytes()) if isinstance(entry, str)]

    def add(self, entry: str) -> None:
        self.entries = [entry, *(old for old in self.entries if old != entry)][:_MOST]
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self.entries))
