"""Records with typed values and numbered classes: from Parquet, or from tensorflow-datasets."""

import importlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from nlm_jax.data.formats.text import begins_with, check_unpacked
from nlm_jax.data.formats.values import as_written
from nlm_jax.errors import NlmError, first_line, listing

TFDS = "tfds:"
TFDS_NAME = "tensorflow-datasets"
# The data sets of these packages are not found until they have been imported.
COLLECTIONS = ("text", "translate", "question_answering", "summarization")


def is_parquet(path: Path) -> bool:
    """Look for Parquet's signature, and the first byte of a page's header, which no text has."""
    return begins_with(path, b"PAR1\x15")


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # slow to import
    from pyarrow.types import is_temporal

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = _label_names(file.schema_arrow.metadata or {})
            # pandas stores an index as a column of its own.
            columns = [name for name in file.schema_arrow.names if not name.startswith("__index_")]
            packed = path.stat().st_size
            unpacked = 0
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_unpacked(path, packed, sum(g.total_byte_size + 8 * g.num_rows for g in groups))
            for batch in file.iter_batches(64, columns=columns):
                # A repeated value is stored once, so the sizes that the file states leave it out.
                check_unpacked(path, packed, unpacked := unpacked + batch.nbytes)
                # Python's own types cannot hold nanoseconds, or distant years.
                cells = [c.cast("string") if is_temporal(c.type) else c for c in batch.columns]
                for record in pyarrow.record_batch(cells, names=batch.schema.names).to_pylist():
                    named = {k: _class_name(record[k], names[k]) for k in names.keys() & record}
                    yield as_written(record | named)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise NlmError(
            f"{path} is cut off or unreadable ({first_line(error)}).\nCopy or download it again."
        ) from error


def _label_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Return the names that `datasets` stores for each column of class numbers or of lists."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        inner = {key: f.get("feature", f) for key, f in features.items() if isinstance(f, dict)}
        return {key: f["names"] for key, f in inner.items() if isinstance(f.get("names"), list)}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}


def tfds_records(source: str) -> Iterator[dict[str, Any]]:
    """Yield a split, such as tfds:glue/sst2:train, which is read without TensorFlow."""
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
            f"{name} is not in {TFDS_NAME}.\n"
            "Check the name in its catalogue at tensorflow.org/datasets."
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
    return _class_name(value, names) if names else value


def _class_name(number: Any, names: Sequence[str]) -> Any:
    """Return the name of a class, or of each in a list. -1 marks an example with no label."""
    if isinstance(number, list) or getattr(number, "ndim", 0) > 0:
        return [_class_name(item, names) for item in number]
    if number is None or isinstance(number, str) or number == -1:
        return None if number == -1 else number
    return names[int(number)] if float(number).is_integer() and 0 <= number < len(names) else number
