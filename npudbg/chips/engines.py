"""The names of DVPP's engines. They stand apart from `dvpp.py`, so that reading a trace need not load the chips."""

ENGINES = {
    "vpc": "VPC engine",
    "jpegd": "JPEG decoder",
    "jpege": "JPEG encoder",
    "pngd": "PNG decoder",
    "vdec": "video decoder",
    "venc": "video encoder",
}
"""The noun for each engine, by its name as a task's resource."""
