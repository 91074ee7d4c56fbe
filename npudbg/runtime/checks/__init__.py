"""The checks that make findings. They watch a run, and never change its codes or its schedule."""
