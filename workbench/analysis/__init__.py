"""Measurements, each returned as a frozen result."""
