"""Gets a failing call out of a program, and turns it into a script that runs without graphjson."""
