"""`python -m wattshed` is the `wattshed` command."""

from wattshed.cli.main import main

raise SystemExit(main())
