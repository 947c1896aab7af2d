"""The subcommands, one a module, found by listing this package.

A module defines `add_parser(subparsers)`, which adds its parser and calls `set_defaults(run=run)` on it. `run(args)`
returns the exit status. Every module is imported for `--help`, so heavy imports (torch, numpy, zmq) go inside `run`.
"""
