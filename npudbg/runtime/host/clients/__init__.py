"""The further processes of a run, which use the engine of the first as its clients.

docs/architecture.md says how the parts fit. These modules run in a client: membership, link and program_side. These
run in the engine's process: door, client, client_memory, folders, leaving, quiet and standstill. Both use the rest.
"""
