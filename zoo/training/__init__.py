"""One run: its plan, its loop, and all that it writes."""
