"""Key bindings. The footer, the help, the palette and the docs are all made from them."""

from textual.binding import Binding


def key(keys: str, action: str, meaning: str, footer: str = "", shown_as: str | None = None) -> Binding:
    """`footer` is the short label of a key that the footer offers, where `shown_as` can name a group."""
    return Binding(keys, action, footer, show=bool(footer), key_display=shown_as, tooltip=meaning)


def key_names(binding: Binding) -> str:
    names = {"question_mark": "?", "colon": ":", "slash": "/", "left_square_bracket": "[", "escape": "esc"}
    names |= {
        "right_square_bracket": "]",
        "exclamation_mark": "!",
        "comma": ",",
        "full_stop": ".",
        "up": "↑",
        "down": "↓",
        "left": "←",
        "right": "→",
    }
    return " ".join(names.get(name, name) for name in binding.key.split(","))
