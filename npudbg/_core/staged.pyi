from enum import IntEnum

class Type(IntEnum):
    SLICE = 0
    CALL = 1
    OPERATOR = 2
    PYTHON = 3
    TASK = 4
    FLOW_START = 5
    FLOW_END = 6
    SAMPLE = 7
    DETAIL = 8
    SKIPPED = 9

class Field(IntEnum):
    TYPE = 0
    TRACK = 1
    TIME = 2
    DURATION = 3
    NAME = 4
    CATEGORY = 5
    HARDWARE_ID = 6
    STREAM = 7
    DEVICE = 8
    LINK = 9
    ABOUT = 10
    EXTRA = 11
    FIELDS = 12

def link(family: int, number: int) -> int: ...
