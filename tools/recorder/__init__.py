"""Records the fixtures with cudnn-frontend's own builder. It imports nothing of graphjson, which the fixtures judge."""
