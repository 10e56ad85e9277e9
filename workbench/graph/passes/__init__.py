"""Graph passes. graph/fusion.py runs them in order."""
