"""Recording an environment, and rebuilding it from its record."""
