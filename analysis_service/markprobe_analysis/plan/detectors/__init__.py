"""Tests that can set the verdict, one file each."""
