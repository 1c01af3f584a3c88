"""The tools for chasing a wrong result, and the two questions that they all put: does it build, and is it right?"""
