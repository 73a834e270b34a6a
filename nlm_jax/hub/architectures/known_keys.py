"""The keys of config.json that are not in an architecture's own table."""

# These are read for every architecture.
COMMON = """
    architectures id2label label2id model_type nlm_pooling nlm_pooling_layer num_labels problem_type
    tie_word_embeddings tokenizer_class
"""
# These change nothing that a trained model computes, in the Transformers classes that we load.
NO_EFFECT = """
    add_cross_attention attn_implementation chunk_size_feed_forward classifier_dropout
    cross_attention_hidden_size directionality dtype embd_pdrop finetuning_task
    gradient_checkpointing initializer_factor initializer_range is_decoder is_encoder_decoder
    is_llama_config n_ctx prefix pretraining_tp remove_invalid_values reorder_and_upcast_attn
    return_dict return_dict_in_generate rope_interleaved sep_token_id sinusoidal_pos_embds
    task_specific_params tf_legacy_loss tie_weights_ torch_dtype torchscript transformers.js_config
    transformers_version use_bfloat16 use_cache
"""
NO_EFFECT_PREFIXES = ("_", "output_", "pooler_", "summary_")
# No architecture supports these at any other value.
UNSUPPORTED: dict[str, object] = {"pruned_heads": {}, "tie_encoder_decoder": False}
UNSUPPORTED |= dict.fromkeys(("quantization_config", "per_layer_config", "kv_sharing_modes"))
