"""The keys of a checkpoint's configuration that transformers or vLLM reads for our families.

Each is honoured, or changes no answer, or is refused unless its value is neutral. A key that
neither library reads changes no answer there, so it is ignored here too.
"""

Neutral = dict[str, tuple[object, ...]]

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "num_labels",
)

# transformers checks these for us, and knows each family's defaults for them.
PARSED = (
    *SIZES,
    "rms_norm_eps",
    "attention_bias",
    "mlp_bias",
    "tie_word_embeddings",
    "sliding_window",
    "use_sliding_window",
    "max_window_layers",
    "layer_types",
    "id2label",
    "pad_token_id",
)

HONOURED = {
    *PARSED,
    *("model_type", "architectures", "dtype", "torch_dtype", "eos_token_id"),
    *("rope_parameters", "rope_scaling", "rope_theta", "rotary_emb_base"),
    *("original_max_position_embeddings", "partial_rotary_factor"),
    *(
        "transformers_weights",
        "is_causal",
        "suppress_tokens",
        "quantization_config",
        "compression_config",
    ),
    # The built-in reranker reads these.
    *("problem_type", "sentence_transformers", "sbert_ce_default_activation_function"),
    *("use_sep_token", "use_pad_token"),
}

HARMLESS = {
    # For training.
    *("attention_dropout", "initializer_range", "initializer_factor", "init_std"),
    *("gradient_checkpointing", "pretraining_tp", "label2id", "initializer_cutoff_factor"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"),
    *("resid_pdrop", "embd_pdrop", "router_jitter_noise"),
    *("router_aux_loss_coef", "output_router_logits"),
    *("embedding_dropout", "mlp_dropout", "deterministic_flash_attn"),
    *("decoder_bias", "sparse_prediction", "sparse_pred_ignore_index"),  # of a masked-word head
    # How the same numbers are computed, or returned.
    *("use_cache", "chunk_size_feed_forward", "attn_implementation", "experts_implementation"),
    *("fusion_config", "distributed_config", "head_dtype", "transformers_version"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_cross_attentions"),
    # The tokenizer's own files decide these.
    *("tokenizer_class", "bos_token_id", "sep_token_id", "cls_token_id"),
    # With these, vLLM refuses longer or allows narrower requests. No answer changes.
    *("n_positions", "max_seq_len", "seq_length", "seq_len", "model_max_length"),
    *("max_target_positions", "max_sequence_length", "max_seq_length"),
    *("is_matryoshka", "matryoshka_dimensions"),
    # Other names for sizes. The tensors' shapes are checked, and so one that differs is found.
    *("attention_head_dim", "hidden_size_per_head", "multi_query", "num_kv_heads", "n_head_kv"),
    "num_heads",
    # transformers checks their form for any model, and only other families use them.
    *("mlp_layer_types", "mtp_layer_types", "number_of_conv_states"),
    *("vision_aspect_ratio", "vision_feature_layer", "vision_feature_select_strategy"),
    # Layers that only draft tokens for speculative decoding.
    *("num_nextn_predict_layers", "mtp_num_hidden_layers", "n_predict"),
}

NEUTRAL: Neutral = {
    # Code of the checkpoint's own, or another configuration than this.
    "auto_map": (),
    "custom_pipelines": (),
    "configuration_files": (),
    **dict.fromkeys(["text_config", "decoder", "generator", "text_encoder"], ()),
    "per_layer_config": (),
    "block_configs": (),
    "is_encoder_decoder": (False,),
    # Weights.
    "hidden_act": ("silu", "swish"),
    # Attention.
    "use_bidirectional_attention": (False,),
    "is_mm_prefix_lm": (False,),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (0,),
    "attn_type_list": (),
    "layers_block_type": (),
    "kv_lora_rank": (),
    "kv_sharing_modes": (),
    "num_kv_shared_layers": (0,),
    # Positions.
    "alibi": (False,),
    "position_embedding_type": ("rope", "rotary"),
    "rope_interleaved": (False,),
    "rotary_pct": (1,),
    "rotary_emb_fraction": (1,),
    "llama_4_scaling": (),
    # Heads.
    "logit_scale": (1,),
    "final_logit_softcapping": (0,),
    "classifier_from_token": (),
    "is_original_qwen3_reranker": (False,),
}

ENCODER_NEUTRAL: Neutral = dict.fromkeys(
    ["is_causal", "is_decoder", "add_cross_attention"], (False,)
)

ROPE_HONOURED = {
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "truncate"),
    *("attention_factor", "attn_factor", "mscale", "mscale_all_dim"),
    *("short_factor", "long_factor", "partial_rotary_factor"),
}

ROPE_HARMLESS = {
    *("mrope_section", "mrope_interleaved"),  # for text, all sections have the same position
}

ROPE_NEUTRAL: Neutral = {
    "short_mscale": (),
    "long_mscale": (),
    "extrapolation_factor": (1,),
    "apply_yarn_scaling": (True,),
    "use_fope": (False,),
    "xdrope_section": (),
}

# These ban or force tokens. The other keys of generation_config.json, such as `temperature`, are
# suggestions for a request's parameters, and a request that gives none gets Volery's defaults.
GENERATION_NEUTRAL: Neutral = {
    "begin_suppress_tokens": (),
    "bad_words_ids": (),
    "force_words_ids": (),
    "sequence_bias": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "stop_strings": (),
    "no_repeat_ngram_size": (0,),
    "watermarking_config": (),
}
