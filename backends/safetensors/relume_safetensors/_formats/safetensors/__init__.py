"""The format `safetensors`: the files that other tools read and write."""
