"""`kvferry estimate`: curves through a collected table's times, and their chart."""
