"""Where the memory of simulated devices lies in the address space."""

DEVICE_BASE = 0x12C0_0000_0000
"""The first address of device 0. No operating system puts host memory near it."""
DEVICE_WINDOW = 1 << 39
"""The distance between the first addresses of two neighbouring devices."""
