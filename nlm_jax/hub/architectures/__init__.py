"""The architectures that load, by the model_type of config.json. A new one is a new table."""

from nlm_jax.config.networks import BiLMConfig, Seq2SeqConfig, Word2VecConfig
from nlm_jax.hub.architectures.decoders import GPT2, LLAMA, MISTRAL
from nlm_jax.hub.architectures.encoders import BERT, DISTILBERT, ROBERTA, XLM_ROBERTA
from nlm_jax.hub.architectures.native import native, native_transformer
from nlm_jax.hub.architectures.t5 import T5

PUBLISHED = {
    "bert": BERT,
    "distilbert": DISTILBERT,
    "roberta": ROBERTA,
    "xlm-roberta": XLM_ROBERTA,
    "gpt2": GPT2,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "t5": T5,
}
ARCHITECTURES = PUBLISHED | {
    "nlm-encoder": native_transformer("encoder", "Nlm"),
    "nlm-decoder": native_transformer("decoder", "NlmForCausalLM"),
    "nlm-encoder-decoder": native_transformer("encoder-decoder", "NlmForConditionalGeneration"),
    "nlm-seq2seq": native("encoder-decoder", "NlmSeq2Seq", Seq2SeqConfig),
    "nlm-bilm": native("encoder", "NlmBiLM", BiLMConfig, "bilm"),
    "nlm-word2vec": native("encoder", "NlmWord2Vec", Word2VecConfig, "word2vec"),
}
