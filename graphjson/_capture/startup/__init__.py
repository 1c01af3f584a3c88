"""This folder goes on the PYTHONPATH of a captured command, so it holds nothing else that could be imported."""
