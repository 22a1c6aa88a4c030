"""For plugin authors: the plugin template and the conformance suite."""
