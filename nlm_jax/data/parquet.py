"""Parquet files, with the label names that Hugging Face's `datasets` stores in them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nlm_jax.data.limits import check_unpacked
from nlm_jax.data.text import begins_with
from nlm_jax.data.values import as_written, class_name
from nlm_jax.errors import NlmError, first_line

NAME = "Parquet"


def is_parquet(path: Path) -> bool:
    """The signature ends with the first byte of a page's header, which no text has."""
    return begins_with(path, b"PAR1\x15")


def records(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # slow to import

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = _label_names(file.schema_arrow.metadata or {})
            # pandas stores an index as a column of its own.
            columns = [name for name in file.schema_arrow.names if not name.startswith("__index_")]
            packed, unpacked = path.stat().st_size, 0
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_unpacked(path, packed, sum(g.total_byte_size + 8 * g.num_rows for g in groups))
            for batch in file.iter_batches(64, columns=columns):
                # A repeated value is stored once, so the sizes that the file states leave it out.
                check_unpacked(path, packed, unpacked := unpacked + batch.nbytes)
                for record in _with_times_as_text(batch).to_pylist():
                    named = {
                        key: class_name(record[key], names[key]) for key in names.keys() & record
                    }
                    yield as_written(record | named)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise NlmError(
            f"{path} is cut off or unreadable ({first_line(error)}).\nCopy or download it again."
        ) from error


def _with_times_as_text(batch: Any) -> Any:
    """Python's own types cannot hold nanoseconds, or distant years."""
    import pyarrow

    columns = [c.cast("string") if pyarrow.types.is_temporal(c.type) else c for c in batch.columns]
    return pyarrow.record_batch(columns, names=batch.schema.names)


def _label_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Of each column of class numbers, or of lists of them."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        inner = {key: f.get("feature", f) for key, f in features.items() if isinstance(f, dict)}
        return {key: f["names"] for key, f in inner.items() if isinstance(f.get("names"), list)}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}
