"""What a loaded model does with texts and files, for each task."""

from nlm_jax.api.predictors.generative import Continuer, Translator
from nlm_jax.api.predictors.sequence import SequencePredictor

Predictor = SequencePredictor | Continuer | Translator
PREDICTORS: dict[str, type[Predictor]] = {
    "encoder": SequencePredictor,
    "decoder": Continuer,
    "encoder-decoder": Translator,
}
