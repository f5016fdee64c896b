"""The studies for docs/calibration.md: their targets, the storage of results, and table formatting."""
