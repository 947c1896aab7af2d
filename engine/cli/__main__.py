"""`python -m kvferry.engine.cli` is the `kvferry` command."""

from kvferry.engine.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
