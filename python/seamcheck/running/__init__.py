"""Starts the judge, and reads its report."""
