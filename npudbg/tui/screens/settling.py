"""A screen that draws a new layout only once. Panes take several rounds to learn their sizes."""

import asyncio

from textual.screen import Screen

_MOST_ROUNDS = 4
_TURNS_IN_A_ROUND = 12


class SettlingScreen(Screen[None]):
    _holds_frames = False

    def settle(self) -> None:
        """Lay out now, and draw once the panes have answered to their sizes."""
        self._holds_frames = True
        self._refresh_layout()
        self.run_worker(self._release, group="frames", exclusive=True)  # type: ignore[arg-type]

    async def _release(self) -> None:
        for _ in range(_MOST_ROUNDS):
            for _ in range(_TURNS_IN_A_ROUND):
                await asyncio.sleep(0)
            if not self._layout_required:
                break
            self._layout_required = False
            self._refresh_layout()
        self._holds_frames = False
        self.refresh()

    def _compositor_refresh(self) -> None:
        if not self._holds_frames:
            super()._compositor_refresh()
