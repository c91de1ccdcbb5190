"""Has transformers write small random checkpoints, and what it computes with them.

In an environment with torch and transformers 5.27: `python tests/pretrained/make_fixtures.py`.
"""

import pathlib
import shutil

import numpy as np
import torch
import transformers as hf

FOLDER = pathlib.Path(__file__).parent / "fixtures"
SMALL = {"vocab_size": 24, "hidden_size": 16, "num_hidden_layers": 2}
SMALL |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
WITH_MLP = SMALL | {"intermediate_size": 20, "num_attention_heads": 4}
NO_ROTATION = {"rope_parameters": {"rope_theta": None}}

# Each config, and the options with which it is saved.
CHECKPOINTS = {
    "olmo_hybrid": (hf.OlmoHybridConfig(**WITH_MLP, **NO_ROTATION), {"max_shard_size": "12KB"}),
    "olmo_hybrid_options": (
        hf.OlmoHybridConfig(
            **WITH_MLP,
            layer_types=["full_attention", "linear_attention"],
            num_key_value_heads=2,
            attention_bias=True,
            tie_word_embeddings=True,
            rms_norm_eps=0.1,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
            linear_conv_kernel_dim=3,
            linear_allow_neg_eigval=False,
        ),
        {"save_original_format": False},
    ),
    "mamba": (hf.MambaConfig(**SMALL, state_size=3), {}),
    "mamba2": (
        hf.Mamba2Config(
            **SMALL,
            state_size=3,
            num_heads=4,
            head_dim=8,
            n_groups=2,
            use_bias=True,
            use_conv_bias=False,
            layer_norm_epsilon=0.1,
            chunk_size=32,
        ),
        {},
    ),
    "llama": (hf.LlamaConfig(**WITH_MLP, num_key_value_heads=2, head_dim=6, rope_theta=100.0), {}),
}


@torch.no_grad()
def write(name, config, options):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():  # So that no zero or one hides a fault.
        parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(FOLDER / name, **options)
    (FOLDER / name / "generation_config.json").unlink()
    tokens = torch.randint(config.vocab_size, (2, 70))
    greedy = model.generate(tokens[:, :9], max_new_tokens=12, do_sample=False)[:, 9:]
    np.savez(FOLDER / f"{name}.npz", tokens=tokens, logits=model(tokens).logits, greedy=greedy)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, (config, options) in CHECKPOINTS.items():
        write(name, config, options)
    hf.OlmoHybridConfig(**NO_ROTATION).to_json_file(FOLDER / "olmo_hybrid_7b.json")
