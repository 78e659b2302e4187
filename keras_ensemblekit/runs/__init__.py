"""The run directory. Nothing else knows its layout, which docs/formats.md describes."""
