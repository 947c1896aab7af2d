"""Runs the copies between a pool's pages and staging."""
