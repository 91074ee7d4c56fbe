"""The life of a simulation on the host: its start and end, its threads and its processes."""
