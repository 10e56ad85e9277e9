"""Draws matplotlib figures from arrays."""
