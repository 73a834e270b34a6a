"""Parquet files, with the label names that Hugging Face's `datasets` stores in them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nlm_jax.data.formats.limits import check_unpacked
from nlm_jax.data.formats.text import begins_with
from nlm_jax.data.formats.values import as_written, class_name
from nlm_jax.errors import NlmError, first_line

NAME = "Parquet"


def is_parquet(path: Path) -> bool:
    """The signature ends with the first byte of a page's header, which no text has."""
    return begins_with(path, b"PAR1\x15")


def records(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # slow to import
    from pyarrow.types import is_temporal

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
                # Python's own types cannot hold nanoseconds, or distant years.
                cells = [c.cast("string") if is_temporal(c.type) else c for c in batch.columns]
                for record in pyarrow.record_batch(cells, names=batch.schema.names).to_pylist():
                    named = {k: class_name(record[k], names[k]) for k in names.keys() & record}
                    yield as_written(record | named)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise NlmError(
            f"{path} is cut off or unreadable ({first_line(error)}).\nCopy or download it again."
        ) from error


def _label_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Of each column of class numbers, or of lists of them."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        inner = {key: f.get("feature", f) for key, f in features.items() if isinstance(f, dict)}
        return {key: f["names"] for key, f in inner.items() if isinstance(f.get("names"), list)}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}
