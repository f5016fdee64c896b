"""All statistics, one file per method. They use NumPy and SciPy and do no I/O."""
