"""The default format, and plain safetensors files. It has no public names of its own."""
