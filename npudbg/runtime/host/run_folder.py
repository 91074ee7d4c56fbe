"""The folder through which the processes that a recorded program starts reach the one that writes the traces."""

RUN_FOLDER = "NPUDBG_RUN"
"""The environment variable that names the folder."""
OPTIONS = "options.json"
LIFELINE = "lifeline"
BUFFER_SUFFIX = ".records"
