"""The folder through which the processes that a recorded program starts reach the one that writes the traces."""

RUN_FOLDER = "NPUDBG_RUN"
"""The environment variable that names the folder."""
OPTIONS = "options.json"
LIFELINE = "lifeline"
BUFFER_SUFFIX = ".records"
STATUS_SUFFIX = ".status"
"""A process leaves its exit status in a file that is named as its record buffer is, but with this suffix."""
