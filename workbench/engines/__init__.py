"""The backends that compute int8 layers."""
