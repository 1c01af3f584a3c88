"""One module for each command. It has `add_arguments` and `main`, and is imported only when its command is chosen."""
