"""What a loaded model does with texts and files, for each task."""

from nlm_jax.api.predictors.encoder import BareEncoder, FineTuned, MaskFiller
from nlm_jax.api.predictors.generative import Continuer, Translator
from nlm_jax.api.predictors.words import TwoWayReader, WordFinder
from nlm_jax.data.readers import READERS

Predictor = BareEncoder | Continuer | Translator
PREDICTORS: dict[str | None, type[Predictor]] = {
    None: BareEncoder,
    **dict.fromkeys(READERS, FineTuned),
    "mlm": MaskFiller,
    "lm": Continuer,
    "translate": Translator,
    "word2vec": WordFinder,
    "bilm": TwoWayReader,
}
