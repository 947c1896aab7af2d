"""The demo: `script` says what to serve, `conductor` drives the two `workers`, and `report` prints what happened."""
