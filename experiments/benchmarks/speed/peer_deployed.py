"""What people deploy on a CPU: ONNX Runtime for an encoder, and CTranslate2 for a decoder."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from experiments.benchmarks.speed.timing import grouped, timed

Job = dict[str, Any]


def embed(job: Job) -> Job:
    import onnxruntime

    session, tokenizer = onnxruntime.InferenceSession(job["onnx"]), _tokenizer(job)

    def run(texts: Sequence[str]) -> np.ndarray:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(list(texts))]
        batches, vectors = grouped(list(map(len, rows))), []
        for some in batches:
            longest = len(rows[some[-1]])
            ids = np.array([rows[index] + [0] * (longest - len(rows[index])) for index in some])
            mask = (ids != 0).astype(int)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            sums = session.run(None, inputs)[0].sum(1, where=mask[..., None] == 1)
            vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return np.concatenate(vectors)[np.concatenate(batches).argsort()]

    return timed(run, job, warm_on=None)


def continue_text(job: Job) -> Job:
    import ctranslate2

    model = ctranslate2.Generator(
        job["ctranslate2"], compute_type="float32", intra_threads=os.cpu_count()
    )
    tokenizer = _tokenizer(job)

    def run(texts: Sequence[str]) -> list[str]:
        prompts = [encoding.tokens for encoding in tokenizer.encode_batch(list(texts))]
        results = model.generate_batch(
            prompts, max_length=job["new_tokens"], include_prompt_in_result=False
        )
        return tokenizer.decode_batch([result.sequences_ids[0] for result in results])

    numbers = timed(run, job, warm_on=None)
    return numbers | {"rate": numbers["rate"] * job["new_tokens"]}


def _tokenizer(job: Job) -> Tokenizer:
    tokenizer = Tokenizer.from_file(job["tokenizer_file"])
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
