"""The `acl` module of pyACL, on the simulated runtime."""

import sys
from types import ModuleType

from npudbg.frontends.acl import blas, descriptors, mdl_aipp, media, op, prof, rt, top, util
from npudbg.frontends.acl.table import Table

_SUBMODULES = {
    "rt": rt.RT,
    "op": op.OP,
    "mdl": mdl_aipp.MDL,
    "util": util.UTIL,
    "prof": prof.PROF,
    "media": media.MEDIA,
    "blas": blas.BLAS,
}
_EMPTY = ("himpi", "fv")


def build() -> ModuleType:
    module = top.TOP.module()
    vars(module).update(descriptors.DESCRIPTORS.entries, __path__=[])
    for name, table in (_SUBMODULES | {name: Table(f"acl.{name}") for name in _EMPTY}).items():
        setattr(module, name, table.module())
    return module


def install() -> None:
    """Make `import acl` and `import acl.rt` give the stand-in."""
    module = sys.modules["acl"] = build()
    for name in (*_SUBMODULES, *_EMPTY):
        sys.modules[f"acl.{name}"] = getattr(module, name)
