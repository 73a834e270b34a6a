"""A split of tensorflow-datasets, such as tfds:glue/sst2:train, read without TensorFlow."""

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from typing import Any

from nlm_jax.data.formats.values import as_written, class_name
from nlm_jax.errors import NlmError, first_line, listing

SCHEME = "tfds:"
NAME = "tensorflow-datasets"
# The data sets of these packages are not found until they have been imported.
COLLECTIONS = ("text", "translate", "question_answering", "summarization")


def records(source: str) -> Iterator[dict[str, Any]]:
    parts = re.fullmatch(r"tfds:([^:]+(?::\d[\d.*]*)?):([^\d].*)", source)
    if parts is None:
        raise NlmError(f"{source} names no split.\nWrite it as in tfds:glue/sst2:train[:10%].")
    builder = _prepared(parts[1])
    try:
        examples = builder.as_data_source(split=parts[2])
    except (ValueError, KeyError, AssertionError) as error:
        raise NlmError(
            f"{source}: that is not a split with examples in it ({first_line(error)}).\n"
            f"The splits are {listing(builder.info.splits)}."
        ) from error
    for start in range(0, len(examples), 256):
        for example in examples.__getitems__(range(start, min(start + 256, len(examples)))):
            yield as_written(_with_names(example, builder.info.features))


def _prepared(name: str) -> Any:
    import tensorflow_datasets as tfds  # slow to import

    for collection in COLLECTIONS:
        with suppress(ImportError):
            importlib.import_module(f"tensorflow_datasets.{collection}")
    try:
        with redirect_stdout(sys.stderr):  # it prints its progress
            builder = tfds.builder(name, file_format="array_record", try_gcs=False)
            if not builder.is_prepared():
                config = tfds.download.DownloadConfig(try_download_gcs=False)
                builder.download_and_prepare(download_config=config)
    except tfds.core.registered.DatasetNotFoundError as error:
        raise NlmError(
            f"{name} is not in {NAME}.\nCheck the name in its catalogue at tensorflow.org/datasets."
        ) from error
    except ImportError as error:
        raise NlmError(
            f"Preparing {name} needs a package that is missing ({first_line(error)}).\n"
            "Install it. Preparing more than about 1 GB needs tensorflow, though reading does not."
        ) from error
    except Exception as error:  # each builder runs code of its own
        raise NlmError(
            f"{name} could not be downloaded and prepared ({first_line(error)}).\n"
            "Check the name and the network. If its link is dead, get the files elsewhere and give "
            "their path."
        ) from error
    return builder


def _with_names(value: Any, feature: Any) -> Any:
    """Put each class's name in place of its number."""
    if isinstance(value, dict):
        return {key: _with_names(item, feature[key]) for key, item in value.items()}
    names = getattr(feature, "names", None)
    return class_name(value, names) if names else value
