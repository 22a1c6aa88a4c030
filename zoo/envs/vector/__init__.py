"""Vector environments: several instances stepped together."""
