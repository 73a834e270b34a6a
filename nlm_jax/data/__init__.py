"""From files to tables, from tables to examples, and from examples to packed batches."""
