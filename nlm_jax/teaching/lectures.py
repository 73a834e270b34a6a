"""The figures of each lecture in its order, under the headings of its parts."""

from typing import NamedTuple


class Lecture(NamedTuple):
    title: str
    credit: str
    parts: dict[str, str]  # the names of the figures under each heading

    @property
    def figures(self) -> list[str]:
        return " ".join(self.parts.values()).split()


LECTURES = {
    "kasner": Lecture(
        "Tokenization and the Transformer",
        "After Zdeněk Kasner's lecture in NI-NLM, 2026",
        {
            "A refresher": "matrix-product feed-forward softmax",
            "Tokenization": """
                token-splits bpe-merges bpe-new-word byte-mapping playground token-counts
            """,
            "Attention": "seq2seq attention-step rnn-alignment sequential-parallel",
            "The Transformer": """
                encoder-decoder unrolled-stack decoder-only encoder-block coreference
                query-key-value self-attention score-functions attention-formula score-scaling
                head-relations multi-head residual-stream layer-norm residuals-compared
                block-feed-forward
            """,
            "Positions": """
                word-order positions-compared embedding-plus-position waves sinusoids
                position-similarity
            """,
            "From the last vector to a token": "output-layer all-together gradients",
        },
    ),
    "vu": Lecture(
        "Attention, the Transformer and BERT",
        "After Thang Vu's lecture on Transformers, 2026",
        {
            "Attention": """
                three-questions seq2seq attention-step luong-attention seq2seq-attention
                bleu-by-length rnn-alignment
            """,
            "The Transformer": """
                vaswani-table three-architectures sequential-parallel coreference query-key-value
                self-attention attention-formula three-attentions embedding-plus-position sinusoids
                multi-head encoder-decoder complexity-table complexity all-heads
            """,
            "BERT": """
                text-classification word2vec contextual-vectors elmo bert-architecture
                bert-pre-training bert-fine-tuning glue-table labels-saved
            """,
        },
    ),
    "pohland": Lecture(
        "The encoder-decoder Transformer",
        "After Sara Pohland's discussion in CS 189/289A, UC Berkeley, 2025",
        {
            "The encoder": """
                encoder-decoder embedding-plus-position query-key-value self-attention encoder-block
            """,
            "The decoder": "masks masked-scores cross-attention-steps cross-attention all-together",
            "Training": "teacher-forcing output-shapes cross-entropy",
            "Inference": "output-layer inference-steps beam-search kv-cache",
        },
    ),
}
# These figures are about their own examples, such as an exercise or a pronoun, and so keep them.
WITH_OWN_TEXT = """
    bpe-merges bpe-new-word token-counts coreference head-relations word-order contextual-vectors
    text-classification bert-pre-training
"""
# These show what a decoder reads, which is the translation if there is one.
OF_THE_TARGET = "masks masked-scores output-shapes"
