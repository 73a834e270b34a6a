"""Do one job with its usual peer."""

import importlib
import sys

from experiments.benchmarks.breadth.rows import Job

BY_WORK = {"audit": "tools", "explain": "tools", "export": "tools", "tokenizer": "tools"}
BY_TASK = {"embed": "sentences", "word2vec": "words"}

job = Job(*sys.argv[1:])
name = BY_WORK.get(job.work) or BY_TASK.get(job.task, "heads")
getattr(importlib.import_module(f"{__package__}.{name}"), job.work)(job)
