"""Atomic I/O, seeding, signals, imports and errors."""
