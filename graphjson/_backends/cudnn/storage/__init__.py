"""Stores compiled programs, in plan files and in the cache."""
