"""Writes the rows of an imported trace. The readers in `npudbg.formats` use this, and know no table."""
