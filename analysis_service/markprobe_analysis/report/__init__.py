"""Compares, verifies, exports and renders reports."""
