"""The sending side: offers, the chunks that serve them, and saves."""
