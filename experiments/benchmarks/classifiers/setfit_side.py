"""Train SetFit (Tunstall et al. 2022) on one file, and print its scores on the test set."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

from experiments.benchmarks.classifiers.samples import ENCODER, read_sample, scores

ITERATIONS, BATCH = 20, 16  # as in the paper


def main(path: Path, most_steps: int) -> None:
    train, test, _ = read_sample(path)
    strategy = "one-vs-rest" if train.targets.ndim == 2 else None
    model = SetFitModel.from_pretrained(ENCODER, multi_target_strategy=strategy)
    # An iteration draws one like and one unlike pair for each row.
    steps = min(most_steps, -(-2 * ITERATIONS * len(train.texts) // BATCH))
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            output_dir=scratch,
            batch_size=BATCH,
            num_iterations=ITERATIONS,
            max_steps=steps,
            save_strategy="no",
            report_to="none",
        )
        rows = Dataset.from_dict({"text": train.texts, "label": train.targets.tolist()})
        Trainer(model=model, args=arguments, train_dataset=rows).train()
    probabilities = np.asarray(model.predict_proba(test.texts, as_numpy=True))
    print(json.dumps(scores(probabilities, test.targets) | {"steps": steps}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
