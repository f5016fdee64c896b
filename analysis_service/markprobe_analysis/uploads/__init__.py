"""Reads and analyzes uploaded files: exports, integer samples and logit arrays."""
