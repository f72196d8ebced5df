"""Load GPT-2 weights that PyTorch wrote into a scanned, sharded JAX model, and continue a text.

    python examples/torch_to_jax.py distilbert/distilgpt2 "The capital of France is"

The model is a name on Hugging Face or a local folder. PyTorch itself is not needed. The model
has other names than the file, one stacked array for all its layers, and an axis for the heads.
Each device gets its own shard straight from the file.
"""

import argparse
import json
import math
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import relume
from relume import Source

RENAMED = {
    "tokens": "wte.weight",
    "positions": "wpe.weight",
    "blocks": "h.{layer}",
    "final_norm": "ln_f",
    "attention_norm": "ln_1",
    "query": "attn.c_attn",
    "key": "attn.c_attn",
    "value": "attn.c_attn",
    "mix": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "kernel": "weight",
    "scale": "weight",
}
FUSED = ("query", "key", "value")
"""GPT-2 keeps these side by side in one array."""


def source(config: dict[str, Any], path: str, saved: Collection[str]) -> Source:
    """Say how a leaf such as `blocks/query/kernel` is made of the file's."""
    keys, width, heads = path.split("/"), config["n_embd"], config["n_head"]
    name = ".".join(RENAMED.get(key, key) for key in keys)
    if "transformer.wte.weight" in saved:
        name = f"transformer.{name}"
    if keys[0] != "blocks":
        return Source(name)
    layers = config["n_layer"]
    stacked = Source.stack(Source(name.format(layer=layer)) for layer in range(layers))
    _, part, kind = keys
    if part in FUSED:
        outer = (layers, width) if kind == "kernel" else (layers,)
        return stacked.reshape(*outer, len(FUSED), heads, -1)[..., FUSED.index(part), :, :]
    if (part, kind) == ("mix", "kernel"):
        return stacked.reshape(layers, heads, -1, width)
    return stacked


def shapes(config: dict[str, Any], mesh: Mesh) -> dict[str, Any]:
    """Describe the model with no values. The heads and the MLP's units are sharded."""
    width, heads = config["n_embd"], config["n_head"]
    sizes = {"width": width, "heads": heads, "head": width // heads, "units": 4 * width}
    sizes |= {"layers": config["n_layer"]}
    sizes |= {"tokens": config["vocab_size"], "positions": config["n_positions"]}

    def array(*axes: str) -> jax.ShapeDtypeStruct:
        spec = PartitionSpec(*("model" if axis in ("heads", "units") else None for axis in axes))
        shape = tuple(sizes[axis] for axis in axes)
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, spec))

    def dense(inputs: list[str], outputs: list[str]) -> dict[str, Any]:
        return {"kernel": array("layers", *inputs, *outputs), "bias": array("layers", *outputs)}

    def norm(*axes: str) -> dict[str, Any]:
        return {"scale": array(*axes), "bias": array(*axes)}

    return {
        "tokens": array("tokens", "width"),
        "positions": array("positions", "width"),
        "blocks": {
            "attention_norm": norm("layers", "width"),
            **{part: dense(["width"], ["heads", "head"]) for part in FUSED},
            "mix": dense(["heads", "head"], ["width"]),
            "mlp_norm": norm("layers", "width"),
            "up": dense(["width"], ["units"]),
            "down": dense(["units"], ["width"]),
        },
        "final_norm": norm("width"),
    }


@jax.jit
def logits(params: dict[str, Any], ids: jax.Array) -> jax.Array:
    def dense(layer: dict[str, Any], x: jax.Array) -> jax.Array:
        return jnp.tensordot(x, layer["kernel"], axes=x.ndim - 1) + layer["bias"]

    def norm(layer: dict[str, Any], x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-5) * layer["scale"] + layer["bias"]

    def apply(x: jax.Array, block: dict[str, Any]) -> tuple[jax.Array, None]:
        normed = norm(block["attention_norm"], x)
        query, key, value = (dense(block[part], normed) for part in FUSED)
        x += dense(block["mix"], jax.nn.dot_product_attention(query, key, value, is_causal=True))
        x += dense(block["down"], jax.nn.gelu(dense(block["up"], norm(block["mlp_norm"], x))))
        return x, None

    x = params["tokens"][ids] + params["positions"][: len(ids)]
    x, _ = jax.lax.scan(apply, x, params["blocks"])
    return norm(params["final_norm"], x) @ params["tokens"].T


def load(folder: Path) -> dict[str, Any]:
    config = json.loads((folder / "config.json").read_text())
    devices = jax.devices()[: math.gcd(jax.device_count(), config["n_head"])]
    target = shapes(config, Mesh(np.array(devices), "model"))
    # The file also holds attention masks, which this model has no use for.
    params: dict[str, Any] = relume.restore(
        folder / "model.safetensors", target, sources=partial(source, config), unexpected="ignore"
    )
    return params


def main(model: str, text: str, tokens: int) -> None:
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
    params = load(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode(text).ids
    for left in range(tokens, 0, -1):
        # Padding keeps the length fixed, so that the model is compiled once.
        scores = logits(params, jnp.array(ids + [0] * left))
        ids.append(int(scores[len(ids) - 1].argmax()))
    print(tokenizer.decode(ids))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("text", nargs="?", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=12)
    main(**vars(parser.parse_args()))
