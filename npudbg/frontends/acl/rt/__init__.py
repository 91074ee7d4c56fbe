"""`acl.rt`, and the functions of `acl/acl_rt.h`. Importing a module adds its calls to the table."""

from npudbg.frontends.acl.rt import buffer, callback, device, event, stream
from npudbg.frontends.acl.rt.base import RT

__all__ = ["RT", "buffer", "callback", "device", "event", "stream"]
