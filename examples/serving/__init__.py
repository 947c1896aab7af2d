"""The parts of serving_loop.py. Start with roles.py, which is where kvferry is called."""
