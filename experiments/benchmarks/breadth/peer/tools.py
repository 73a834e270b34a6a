"""The work that is no task: cleanlab, Captum, PyTorch's exporter and `tokenizers`."""

from experiments.benchmarks.breadth.inputs import read
from experiments.benchmarks.breadth.rows import VOCABULARY, Job


def audit(job: Job) -> None:
    import numpy as np
    from cleanlab.filter import find_label_issues
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    rows = read(job.data)
    vectors = SentenceTransformer(job.model).encode([row["text"] for row in rows])
    _, labels = np.unique([row["label"] for row in rows], return_inverse=True)
    probabilities = cross_val_predict(LogisticRegression(), vectors, labels, method="predict_proba")
    print(find_label_issues(labels, probabilities, n_jobs=1).nonzero())


def explain(job: Job) -> None:
    import torch
    import transformers
    from captum.attr import LayerIntegratedGradients

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(job.model)
    gradients = LayerIntegratedGradients(lambda ids: model(ids).logits, model.base_model.embeddings)
    for row in read(job.data):
        ids = tokenizer(row["text"], return_tensors="pt").input_ids
        masked = ids.clone()
        masked[:, 1:-1] = tokenizer.mask_token_id
        with torch.no_grad():
            label = model(ids).logits.argmax(-1)
        for points in (16 << doublings for doublings in range(7)):  # as ours, to within 1%
            scores, error = gradients.attribute(
                ids, masked, target=label, n_steps=points, return_convergence_delta=True
            )
            if error.abs() <= 0.01 * (scores.sum() - error).abs():
                break
        print(scores.sum(-1).tolist())


def export(job: Job) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    inputs = dict(tokenizer(["A first text", "Another"], padding=True, return_tensors="pt"))
    torch.onnx.export(
        transformers.AutoModel.from_pretrained(job.model),
        f=f"{job.out}.onnx",
        kwargs=inputs,
        dynamic_shapes={name: {0: "batch", 1: "length"} for name in inputs},
    )


def tokenizer(job: Job) -> None:
    import tokenizers

    kinds = {
        "bpe": tokenizers.CharBPETokenizer,
        "byte-bpe": tokenizers.ByteLevelBPETokenizer,
        "unigram": tokenizers.SentencePieceUnigramTokenizer,
        "wordpiece": tokenizers.BertWordPieceTokenizer,
    }
    trained = kinds[job.task]()
    trained.train([job.data], vocab_size=VOCABULARY, show_progress=False)
    trained.save(job.out)
