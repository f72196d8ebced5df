"""The default format, and plain safetensors. They share the header of a data file."""
