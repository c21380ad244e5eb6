"""Offline evaluation, baselines and the report."""
