"""Small configs of each family, with only the keys that decide its layers."""

LLAMA = {
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "max_position_embeddings": 8192,
}
MOE = LLAMA | {"model_type": "deepseek_v3", "n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
MOE |= {"moe_intermediate_size": 256, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 32}
INDEXER = {"index_topk": 256, "index_n_heads": 8, "index_head_dim": 128}

FAMILIES = {
    "qwen3_5_text": {
        "linear_num_value_heads": 8,
        "linear_num_key_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "mamba_ssm_dtype": "float32",
    },
    "kimi_linear": LATENT | {"linear_attn_config": {"num_heads": 4, "head_dim": 16, "kda_layers": [1, 2, 3]}},
    "nemotron_h": {
        "hybrid_override_pattern": "M-M*M-M-M*M-",
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 32,
    },
    "deepseek_v32": LATENT | INDEXER,
    "glm_moe_dsa": LATENT | INDEXER | {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "minimax_m3": {
        "sparse_attention_config": {
            "sparse_attention_freq": [0] * 2 + [1] * 10,
            "sparse_num_index_heads": 4,
            "sparse_index_dim": 8,
            "sparse_topk_blocks": 2,
            "sparse_block_size": 128,
        }
    },
    "deepseek_v4": INDEXER
    | {"compress_ratios": [0, 0, *[4, 128] * 5, 0], "head_dim": 512, "q_lora_rank": 32, "sliding_window": 128}
    | {"o_groups": 2, "o_lora_rank": 16},
    "gemma4_text": {"head_dim": 16, "global_head_dim": 32, "num_key_value_heads": 2, "num_kv_shared_layers": 6},
    "llama4_text": {"attention_chunk_size": 1024},
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1, 1] * 4,
        "num_key_value_heads": 1,
        "swa_num_key_value_heads": 2,
        "v_head_dim": 8,
        "sliding_window": 128,
    },
    "step3p5": {
        "layer_types": ["full_attention", "sliding_attention"] * 6,
        "num_attention_groups": 2,
        "sliding_window": 512,
    },
    "nemotron-nas": {
        "block_configs": [
            {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 5.25}},
            {"attention": {"no_op": True}, "ffn": {"ffn_mult": 12}},
        ]
        * 6
    },
}


def family(model_type, **keys):
    return LLAMA | {"model_type": model_type} | FAMILIES[model_type] | keys
