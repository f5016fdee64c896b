"""Requests for samples that several stages share."""
