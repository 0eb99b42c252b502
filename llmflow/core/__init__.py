"""What every package may import. It imports nothing else of ours."""
