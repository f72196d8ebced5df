"""The default format, `relume`. docs/reference/format.md is its specification."""
