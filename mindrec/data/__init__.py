"""Ids, histories, features and splits, as arrays."""
