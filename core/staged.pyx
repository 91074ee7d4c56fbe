"""The layout of staged events, for Python."""


def link(uint64_t family, int64_t number):
    """Return the key under which the two ends of a flow find each other."""
    return mixed(family, number)
