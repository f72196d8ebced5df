"""Tiny models of transformers, one for each way in which the Hub's layout differs from theirs."""

import torch
import transformers

TEXT = {
    "vocab_size": 32,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
EXPERTS = TEXT | {"num_key_value_heads": 1, "num_experts_per_tok": 2}
MODELS = {
    # With over ten experts, their names do not sort as their numbers do.
    "Qwen3MoeForCausalLM": EXPERTS | {"num_experts": 12, "moe_intermediate_size": 4},
    "MixtralForCausalLM": EXPERTS | {"num_local_experts": 3, "tie_word_embeddings": True},
    "ViTForImageClassification": TEXT | {"image_size": 4, "patch_size": 2},
    "GPT2LMHeadModel": {"vocab_size": 32, "n_embd": 8, "n_layer": 1, "n_head": 2},
    "BertForMaskedLM": TEXT,
    "NomicBertModel": TEXT,
    "MarianMTModel": {"vocab_size": 32, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    | {"encoder_ffn_dim": 4, "decoder_ffn_dim": 4, "pad_token_id": 0, "decoder_start_token_id": 0},
}


def make(name, seed=0, **changes):
    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    return kind(kind.config_class(**MODELS[name] | changes)).eval()


@torch.no_grad()
def output(model):
    if model.main_input_name == "pixel_values":
        return model(torch.linspace(0, 1, 48).view(1, 3, 4, 4))[0]
    ids = torch.tensor([[3, 1, 4, 15]])
    return model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))[0]
