"""Making and stepping environments, and their spaces as arrays and as JSON. Nothing here needs torch."""
