"""Executing runs concurrently, in local processes or on Ray."""
