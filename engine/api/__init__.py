"""What users call: engines, handles, options and rank groups."""
