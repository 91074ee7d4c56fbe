"""The folder through which the processes that a recorded program starts reach the one that writes the traces."""

RUN_FOLDER = "NPUDBG_RUN"
"""The environment variable that names it."""
OPTIONS, LIFELINE, BUFFER_SUFFIX = "options.json", "lifeline", ".records"
