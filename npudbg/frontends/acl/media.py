"""`acl.media`: the memory of DVPP."""

from npudbg.frontends.acl.rt.base import located, with_last
from npudbg.frontends.acl.table import Table
from npudbg.runtime.ops import memory

MEDIA = Table("acl.media")
MEDIA.values("dvpp_malloc", "K", lambda me, size: memory.allocate_in(me, "dvpp", size), "create")
MEDIA.code("dvpp_free", "K", located(with_last(memory.free, "dvpp"), 0), "launch")
