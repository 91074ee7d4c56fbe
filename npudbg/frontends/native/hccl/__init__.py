"""HCCL in C, with a thread or a process for each rank."""
