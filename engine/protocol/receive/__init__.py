"""The receiving side: fetches, the ledger that checks them, and the senders that answer."""
