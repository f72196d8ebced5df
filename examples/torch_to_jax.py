"""Load GPT-2 weights that PyTorch wrote into a plain JAX tree, and continue a text with them.

    python examples/torch_to_jax.py distilbert/distilgpt2 "The capital of France is"

The model is a name on Hugging Face or a local folder. PyTorch itself is not needed.
"""

import argparse
import json
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import relume

RENAMED = {
    "tokens": "wte.weight",
    "positions": "wpe.weight",
    "blocks": "h",
    "final_norm": "ln_f",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "mix": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "kernel": "weight",
    "scale": "weight",
}


def torch_name(path: str, saved: Collection[str]) -> str:
    """Turn `blocks/0/qkv/kernel` into `transformer.h.0.attn.c_attn.weight`."""
    name = ".".join(RENAMED.get(key, key) for key in path.split("/"))
    return name if name in saved else f"transformer.{name}"


def shapes(config: dict[str, Any]) -> dict[str, Any]:
    width = config["n_embd"]
    array = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    norm = {"scale": array((width,)), "bias": array((width,))}
    sizes = {"qkv": (1, 3), "mix": (1, 1), "up": (1, 4), "down": (4, 1)}
    block = {"attention_norm": norm, "mlp_norm": norm} | {
        name: {"kernel": array((m * width, n * width)), "bias": array((n * width,))}
        for name, (m, n) in sizes.items()
    }
    return {
        "tokens": array((config["vocab_size"], width)),
        "positions": array((config["n_positions"], width)),
        "blocks": [block] * config["n_layer"],
        "final_norm": norm,
    }


@partial(jax.jit, static_argnames="heads")
def logits(params: dict[str, Any], ids: jax.Array, heads: int) -> jax.Array:
    def dense(layer: dict[str, Any], x: jax.Array) -> jax.Array:
        return x @ layer["kernel"] + layer["bias"]

    def norm(layer: dict[str, Any], x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-5) * layer["scale"] + layer["bias"]

    x = params["tokens"][ids] + params["positions"][: len(ids)]
    for block in params["blocks"]:
        qkv = dense(block["qkv"], norm(block["attention_norm"], x)).reshape(len(ids), 3, heads, -1)
        attended = jax.nn.dot_product_attention(*qkv.swapaxes(0, 1), is_causal=True)
        x += dense(block["mix"], attended.reshape(x.shape))
        x += dense(block["down"], jax.nn.gelu(dense(block["up"], norm(block["mlp_norm"], x))))
    return norm(params["final_norm"], x) @ params["tokens"].T


def load(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    config = json.loads((folder / "config.json").read_text())
    # The file also holds attention masks, which this model has no use for.
    params = relume.restore(
        folder / "model.safetensors", shapes(config), sources=torch_name, unexpected="ignore"
    )
    return params, config


def main(model: str, text: str, tokens: int) -> None:
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
    params, config = load(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode(text).ids
    for left in range(tokens, 0, -1):
        # Padding keeps the length fixed, so that the model is compiled once.
        scores = logits(params, jnp.array(ids + [0] * left), config["n_head"])
        ids.append(int(scores[len(ids) - 1].argmax()))
    print(tokenizer.decode(ids))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("text", nargs="?", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=12)
    main(**vars(parser.parse_args()))
