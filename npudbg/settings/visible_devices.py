"""ASCEND_RT_VISIBLE_DEVICES: the devices that a process can use, which it numbers from 0."""

from itertools import pairwise

VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"


def visible_devices(text: str, device_count: int) -> list[int]:
    """Return the listed devices. The list is cut at the first item that is no device, and must rise."""
    found = []
    for item in map(str.strip, text.split(",")):
        if not (item.isdecimal() and len(item) < 10 and int(item) < device_count):
            break
        found.append(int(item))
    return found if all(one < other for one, other in pairwise(found)) else []
