"""Monitoring: detects changes in a target relative to its baseline audit."""
