"""The default format, `relume`. docs/format.md is its specification."""
