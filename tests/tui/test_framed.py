"""Panes keep their borders and rows between frames, and must still look as Textual would draw them."""

import pytest
from screens import WIDE, app_for, drive
from textual.scroll_view import ScrollView

from npudbg.tui.widgets.framed import Framed


def cells_of(strips):
    return [[(glyph, segment.style) for segment in strip for glyph in segment.text] for strip in strips]


@pytest.mark.parametrize("has_colour", [True, False])
def test_every_pane_looks_as_textual_draws_it(demo, monkeypatch, has_colour):
    if not has_colour:
        monkeypatch.setenv("NO_COLOR", "1")
    compared = set()

    def compare(screen):
        for pane in screen.query(Framed):
            if pane.region and pane.display:
                whole = pane.region.size.region
                assert cells_of(pane.render_lines(whole)) == cells_of(ScrollView.render_lines(pane, whole)), pane
                compared.add(type(pane).__name__)

    async def script(ui):
        for key in ("n", "n", "tab", "w", "z", "z", "2", "tab", "3", "5", "1"):
            await ui.press(key)
            compare(ui.pilot.app.screen)
        ui.pilot.app.theme = "npudbg-light"
        await ui.settle()
        compare(ui.pilot.app.screen)
        await ui.pilot.resize_terminal(80, 24)
        await ui.settle()
        compare(ui.pilot.app.screen)

    drive(app_for(demo("bad-index")), script, WIDE)
    assert {"Timeline", "Source", "TitleBar", "KeyBar"} <= compared
