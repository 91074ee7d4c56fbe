"""The checks that make findings. They watch a run through state/observer.py, and never change what it does."""
