"""`acl.media`: DVPP, for Python and for C. Importing each module declares its calls."""

from npudbg.frontends.acl.media import decoding, descriptors, encoding, stills, vpc
from npudbg.frontends.acl.media.base import MEDIA

__all__ = ["MEDIA", "decoding", "descriptors", "encoding", "stills", "vpc"]
