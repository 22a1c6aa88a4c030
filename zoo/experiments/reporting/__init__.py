"""Grouping runs, and reporting on the groups."""
