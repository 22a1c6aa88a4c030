"""Collecting experience, storing it, and cutting it into batches."""
