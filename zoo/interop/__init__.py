"""Exporting agents to other runtimes. formats.py lists the formats."""
