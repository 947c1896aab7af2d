"""The parts of the scheduler half."""
