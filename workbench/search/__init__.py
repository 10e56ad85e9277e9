"""Searching over qconfigs and engines, and the history of saved runs."""
