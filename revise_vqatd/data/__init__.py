"""Images, tables, storage and data sets."""
