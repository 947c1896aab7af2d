"""The demo: `inputs` says what to serve, `router` drives the two `workers`, and `report` prints what happened."""
