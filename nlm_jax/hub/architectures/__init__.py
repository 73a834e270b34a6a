"""The architectures that load, by the model_type of config.json. A new one is a new table."""

from nlm_jax.config.networks import BiLMConfig, Seq2SeqConfig, Word2VecConfig
from nlm_jax.hub.architectures import bart, deberta, decoders, encoders, gemma, modernbert, qwen, t5
from nlm_jax.hub.architectures.native import native, native_transformer, own_module

PUBLISHED = {
    "bert": encoders.BERT,
    "distilbert": encoders.DISTILBERT,
    "roberta": encoders.ROBERTA,
    "xlm-roberta": encoders.XLM_ROBERTA,
    "camembert": encoders.CAMEMBERT,
    "electra": encoders.ELECTRA,
    "mpnet": encoders.MPNET,
    "deberta-v2": deberta.DEBERTA,
    "modernbert": modernbert.MODERNBERT,
    "gpt2": decoders.GPT2,
    "llama": decoders.LLAMA,
    "mistral": decoders.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "gemma3_text": gemma.GEMMA3,
    "marian": bart.MARIAN,
    "bart": bart.BART,
    "t5": t5.T5,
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
