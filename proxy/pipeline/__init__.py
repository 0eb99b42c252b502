"""One request from admission to record. It knows nothing of HTTP. Start reading at `run.py`."""
