"""Serves requests on a 288 MiB device, and runs out of memory while most of it is free."""

import sys

import acl

from npudbg.demos.pyacl_kit import check

MIB, REQUESTS = 1 << 20, 12

check(acl.init())
check(acl.rt.set_device(0))
# The bug is to allocate these long-lived buffers between the short-lived ones, in place of up front.
caches = [check(acl.rt.malloc(3 * MIB, 0)) for _ in range(REQUESTS)] if "--fixed" in sys.argv else []
activations = []
for request in range(REQUESTS):
    activations.append(check(acl.rt.malloc((11 + request % 3 * 4) * MIB, 0)))
    if len(caches) <= request:
        caches.append(check(acl.rt.malloc(3 * MIB, 0)))
    check(acl.rt.memset(caches[request], 64, request, 64))
for pointer in activations:
    check(acl.rt.free(pointer))

free, total, _ = acl.rt.get_mem_info(1)
_, ret = acl.rt.malloc(96 * MIB, 0)
print(f"{free // MIB} of {total // MIB} MiB are free; allocating 96 MiB returned {ret}")
check(acl.rt.reset_device(0))
check(acl.finalize())
