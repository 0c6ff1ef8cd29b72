"""Showing a study's results."""
