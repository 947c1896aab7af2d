"""The parts of serving_loop.py. Start with worker.py, which is where kvferry is called."""
