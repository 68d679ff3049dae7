"""Calls a function on the ranks of a case, and answers the judge for it."""
