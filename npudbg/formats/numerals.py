"""Reads numbers as spreadsheets write them: with a decimal point or comma, grouped digits, and perhaps a unit."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from npudbg.formats.headers import UNITS, folded

_NUMERAL = re.compile(rf'=?"?([-+]?)([0-9.,]*[0-9][0-9.,]*)(e[-+]?[0-9]+)?({UNITS})?"?')
_GROUPING_WITHOUT_DOUBT = re.compile("[ '’]")
_EITHER_WAY = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = re.compile(r"[0-9]{1,3}([.,][0-9]{2,3})*[.,][0-9]{3}")
_OTHER_MARK = {".": ",", ",": "."}
_MOST_DIGITS_IN_A_SPREADSHEET = 15


class Numeral(NamedTuple):
    """The parts of a number as it was written. `digits` still holds its points and commas."""

    sign: str
    digits: str
    exponent: str
    unit: str | None

    @property
    def is_ambiguous(self) -> bool:
        """Whether the number is like 1,234, which could be a little more than one or more than a thousand."""
        return not self.exponent and bool(_EITHER_WAY.fullmatch(self.digits))

    def own_decimal_mark(self) -> str | None:
        """Return the decimal mark that the writer must have used, or None if the number does not tell."""
        marks = re.findall("[.,]", self.digits)
        if not marks or self.is_ambiguous:
            return None
        return marks[-1] if marks.count(marks[-1]) == 1 else _OTHER_MARK[marks[-1]]

    def plain(self, decimal_mark: str) -> str | None:
        """Return the number as Python writes one, or None if its digits are grouped as no one groups them."""
        whole, _, fraction = self.digits.partition(decimal_mark)
        grouping_mark = _OTHER_MARK[decimal_mark]
        if (grouping_mark in whole and not _GROUPED.fullmatch(whole)) or re.search("[.,]", fraction):
            return None
        return f"{self.sign}{whole.replace(grouping_mark, '')}.{fraction}{self.exponent}"


def parse_numeral(cell: str) -> Numeral | None:
    found = _NUMERAL.fullmatch(_GROUPING_WITHOUT_DOUBT.sub("", folded(cell)).replace("−", "-"))
    return Numeral(found[1], found[2], found[3] or "", found[4]) if found else None


def decimal_marks_in(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that these cells prove to be in use."""
    marks = set()
    for numeral in filter(None, map(parse_numeral, set(cells))):
        mark = numeral.own_decimal_mark()
        # A profiler's timestamp passes through a spreadsheet as text, and keeps its point among decimal commas.
        is_untouched = mark == "." and len(numeral.digits) > _MOST_DIGITS_IN_A_SPREADSHEET + 1
        if mark and not is_untouched:
            marks.add(mark)
    return marks
