"""Settings, field types, schedules and parsing."""
