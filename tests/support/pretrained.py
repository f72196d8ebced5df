"""Real models from the Hugging Face Hub."""

from pathlib import Path

import pytest


def distilgpt2():
    """Give its folder, or skip the test."""
    from huggingface_hub import snapshot_download

    try:
        files = ["config.json", "model.safetensors"]
        return Path(snapshot_download("distilbert/distilgpt2", allow_patterns=files))
    except OSError as error:
        pytest.skip(f"distilbert/distilgpt2 cannot be downloaded: {error}")
