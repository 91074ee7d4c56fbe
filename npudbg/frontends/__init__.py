"""Stand-ins for the vendor's modules: thin translations onto the runtime."""
