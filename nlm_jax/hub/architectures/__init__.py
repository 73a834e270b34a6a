"""The architectures that load, by the model_type of config.json. A new one is a new table."""

from nlm_jax.config.architecture import BiLMConfig, Seq2SeqConfig, Word2VecConfig
from nlm_jax.hub.architectures import decoders, encoder_decoders, encoders
from nlm_jax.hub.architectures.native import native, native_transformer, own_module

PUBLISHED = {
    "bert": encoders.BERT,
    "distilbert": encoders.DISTILBERT,
    "roberta": encoders.ROBERTA,
    "xlm-roberta": encoders.XLM_ROBERTA,
    "camembert": encoders.CAMEMBERT,
    "electra": encoders.ELECTRA,
    "mpnet": encoders.MPNET,
    "deberta-v2": encoders.DEBERTA,
    "modernbert": encoders.MODERNBERT,
    "gpt2": decoders.GPT2,
    "llama": decoders.LLAMA,
    "mistral": decoders.MISTRAL,
    "qwen2": decoders.QWEN2,
    "qwen3": decoders.QWEN3,
    "qwen3_moe": decoders.QWEN3_MOE,
    "gemma3_text": decoders.GEMMA3,
    "gpt_neox": decoders.GPT_NEOX,
    "olmo2": decoders.OLMO2,
    "phi3": decoders.PHI3,
    "smollm3": decoders.SMOLLM3,
    "mixtral": decoders.MIXTRAL,
    "marian": encoder_decoders.MARIAN,
    "bart": encoder_decoders.BART,
    "t5": encoder_decoders.T5,
    "mt5": encoder_decoders.MT5,
}
ARCHITECTURES = PUBLISHED | {
    "nlm-encoder": native_transformer("encoder", "Nlm"),
    "nlm-decoder": native_transformer("decoder", "NlmForCausalLM"),
    "nlm-encoder-decoder": native_transformer("encoder-decoder", "NlmForConditionalGeneration"),
    "nlm-seq2seq": native("encoder-decoder", "NlmSeq2Seq", Seq2SeqConfig),
    "nlm-bilm": native("encoder", "NlmBiLM", BiLMConfig, "bilm"),
    "nlm-word2vec": native("encoder", "NlmWord2Vec", Word2VecConfig, "word2vec"),
    "nlm-module-encoder": own_module("encoder"),
    "nlm-module-decoder": own_module("decoder"),
    "nlm-module-encoder-decoder": own_module("encoder-decoder"),
}
