"""A folder that a run puts on `sys.path`, so that nothing here shadows a real module elsewhere."""
