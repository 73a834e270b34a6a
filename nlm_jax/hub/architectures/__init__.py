"""The architectures that load, by the model_type of config.json. A new one is a new table."""

from nlm_jax.config.networks import BiLMConfig, Seq2SeqConfig, Word2VecConfig
from nlm_jax.hub.architectures.decoders import GPT2, LLAMA, MISTRAL
from nlm_jax.hub.architectures.encoders import BERT, DISTILBERT, ROBERTA, XLM_ROBERTA
from nlm_jax.hub.architectures.own import own, own_transformer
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
    "nlm-encoder": own_transformer("encoder", "Nlm"),
    "nlm-decoder": own_transformer("decoder", "NlmForCausalLM"),
    "nlm-encoder-decoder": own_transformer("encoder-decoder", "NlmForConditionalGeneration"),
    "nlm-seq2seq": own("encoder-decoder", "NlmSeq2Seq", Seq2SeqConfig),
    "nlm-bilm": own("encoder", "NlmBiLM", BiLMConfig, "bilm"),
    "nlm-word2vec": own("encoder", "NlmWord2Vec", Word2VecConfig, "word2vec"),
}
