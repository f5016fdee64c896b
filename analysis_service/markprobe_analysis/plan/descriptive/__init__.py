"""Tests that never set the verdict: the paper's descriptive statistics, and the check of the operator's key."""
