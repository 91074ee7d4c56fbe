"""Panes. Each draws only the rows that are visible."""
