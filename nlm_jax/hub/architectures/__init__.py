"""The architectures that load, by the model_type of config.json. A new one is a new table."""

from nlm_jax.hub.architectures.decoders import GPT2, LLAMA, MISTRAL
from nlm_jax.hub.architectures.encoders import BERT, DISTILBERT, ROBERTA, XLM_ROBERTA
from nlm_jax.hub.architectures.own import own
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
    "nlm-encoder": own("encoder", "Nlm"),
    "nlm-decoder": own("decoder", "NlmForCausalLM"),
    "nlm-encoder-decoder": own("encoder-decoder", "NlmForConditionalGeneration"),
}
