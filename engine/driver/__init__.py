"""Feeds the protocol its events, and performs its actions."""
