"""What `minitp train` and `minitp generate` run. Start with `loop.py`."""
