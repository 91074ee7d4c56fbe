"""Becomes the simulated `acl` module when a program imports it."""

from npudbg.frontends.acl import install

install()
