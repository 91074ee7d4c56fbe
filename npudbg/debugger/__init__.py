"""The cursor, breakpoints and the command language."""
