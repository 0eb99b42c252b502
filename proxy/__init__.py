"""The inference path: admit, rewrite, route, relay, meter. Start reading at `view.py`."""
