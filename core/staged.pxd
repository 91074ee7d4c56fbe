# The events of a timeline on their way into a trace, as rows of integers. Texts are ids into one list.

from libc.stdint cimport int64_t, uint64_t

cpdef enum Type:
    SLICE  # Not yet known to be one of the next four.
    CALL
    OPERATOR
    PYTHON
    TASK
    FLOW_START
    FLOW_END
    SAMPLE
    DETAIL  # A row of a summary table, which describes a task or else becomes one.
    SKIPPED

cpdef enum Field:
    TYPE
    TRACK
    TIME
    DURATION  # Of a sample: the bits of its value.
    NAME
    CATEGORY  # Of a sample: its series.
    HARDWARE_ID
    STREAM
    DEVICE
    LINK  # Events with the same key here belong together, such as a call and its task. It is -1 for none.
    ABOUT  # A task's description.
    EXTRA  # A host event's stack, or a task's counters.
    FIELDS  # The number of fields.


cdef inline int64_t mixed(uint64_t a, uint64_t b) noexcept:
    """Hash two numbers into one key, which is never negative."""
    a = (a ^ b * 0x9E3779B97F4A7C15ULL) * 0xBF58476D1CE4E5B9ULL
    return ((a ^ a >> 29) * 0x94D049BB133111EBULL + b) >> 1
