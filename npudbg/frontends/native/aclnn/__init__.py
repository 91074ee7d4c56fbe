"""aclnn, the C API whose operators are planned in one call and queued in a second. Importing this declares it."""

from npudbg.frontends.native.aclnn import executors, objects, operators

__all__ = ["executors", "objects", "operators"]
