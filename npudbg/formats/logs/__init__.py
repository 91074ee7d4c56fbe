"""Reads the logs of failed jobs: who wrote each line, what it states, and which fault came first."""
