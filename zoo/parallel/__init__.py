"""Worker processes, their request loop and context, and the Ray connection."""
