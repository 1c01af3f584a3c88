"""graphjson beside cudnn-frontend: `python -m benchmarks`."""
