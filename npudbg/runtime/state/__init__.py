"""The cluster, its processes, and the objects that they own."""
