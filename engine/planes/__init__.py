"""The ways by which a receiver reaches a sender's bytes."""
