"""Talks to cudnn-frontend: loads it, lowers subgraphs into it, and has it build execution plans."""
