"""Completion of SQL: the views, their columns, and SQLite's own words."""

import re
from functools import cache

from npudbg.trace import query

_KEYWORDS = (
    *("SELECT", "FROM", "WHERE", "GROUP BY", "ORDER BY", "HAVING", "LIMIT", "JOIN", "LEFT JOIN", "USING", "DISTINCT"),
    *("AND", "NOT", "NULL", "LIKE", "BETWEEN", "DESC", "CASE", "WHEN", "THEN", "ELSE", "WITH", "UNION ALL", "OVER"),
    *("PARTITION BY", "count(", "sum(", "avg(", "min(", "max(", "round(", "coalesce(", "json_extract("),
)
_WHOLE_WORDS = ("as", "on", "in", "is", "or", "by", "asc", "end")
_NAMED_VIEW = re.compile(r"\b(?:from|join)\s+(\w+)(?:\s+(?:as\s+)?(?!join\b|from\b)(\w+))?", re.IGNORECASE)


@cache
def _columns() -> dict[str, list[str]]:
    return {view.name: list(view.columns) for view in query.views()}


def views_in(sql: str) -> dict[str, str]:
    """Return the views that a statement reads, under their own names and under their aliases."""
    found: dict[str, str] = {}
    for view, alias in _NAMED_VIEW.findall(sql):
        if view.lower() in _columns():
            found |= dict.fromkeys(filter(None, (view.lower(), alias.lower())), view.lower())
    return found


def completions(sql: str, offset: int) -> tuple[str, list[str]]:
    """Return the part of a word before this place in a statement, and the words that it can become, best first."""
    before = sql[:offset]
    found = re.search(r"(?:(\w+)\.)?(\w*)\Z", before[-200:])
    assert found
    qualifier, typed = found.groups()
    is_in_text = before.count("'") % 2 == 1
    if is_in_text or re.match(r"\w", sql[offset:]) or typed[:1].isdigit():
        return typed, []
    views = views_in(sql)
    if qualifier:
        words = _columns().get(views.get(qualifier.lower(), qualifier.lower()), [])
    elif re.search(r"\b(from|join)\s+\w*\Z", before[-200:], re.IGNORECASE):
        words = list(_columns())
    elif typed and typed.lower() not in _WHOLE_WORDS:
        read = dict.fromkeys(views.values()) or _columns()
        keywords = [word.lower() if typed.islower() else word for word in _KEYWORDS]
        words = [column for view in read for column in _columns()[view]]
        words = keywords + words if typed.isupper() or not views else words + keywords
    else:
        words = []
    fitting = [word for word in dict.fromkeys(words) if word.lower().startswith(typed.lower())]
    return typed, [word for word in fitting if len(word) > len(typed)]
