"""The whole C API. Importing a module that declares headers or calls adds them."""

from importlib import import_module

from npudbg.frontends.native.declarations import FUNCTIONS, HEADERS, Function, Header

_MODULES = {
    "npudbg.frontends.native.hooks": ("hook_",),
    "npudbg.frontends.native.api": ("acl",),
    "npudbg.frontends.native.api.lower": ("rt",),
    "npudbg.frontends.native.hccl.calls": ("Hccl",),
    "npudbg.frontends.native.api.marks": ("mstx",),
    "npudbg.frontends.native.aclnn": ("acl", "Acl"),
    "npudbg.frontends.native.api.unsimulated": ("acl",),
    "npudbg.frontends.native.ascendc.calls": ("aclrt",),
}
"""Each declaring module, with how the names of its functions begin. A program loads only the modules that it needs."""


def all_headers() -> list[Header]:
    for module in _MODULES:
        import_module(module)
    return sorted(HEADERS.values(), key=lambda header: header.path)


def find(name: str) -> Function | None:
    """Return the function of this name. One that is not simulated is returned only if no module simulates it."""
    for module, beginnings in _MODULES.items():
        if name.startswith(beginnings):
            import_module(module)
            if name in FUNCTIONS and FUNCTIONS[name].body:
                break
    return FUNCTIONS.get(name)
