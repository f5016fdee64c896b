"""Checks of the sampler's entropy and determinism, without which a result from text is not valid."""
