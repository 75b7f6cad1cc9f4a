"""`python -m drafthead`, and `accelerate launch -m drafthead run RECIPE`."""

from drafthead.cli.main import main

main()
