"""PyTorch's operators as data, and their evaluation on the CPU. Nothing here needs a simulation."""
