"""The package's internal ops. scripts/generate_api.py writes this file from their declarations."""

# fmt: off

