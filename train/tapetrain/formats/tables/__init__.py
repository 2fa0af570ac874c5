"""Tables: CSV, Parquet and DataFrames. They cannot be read by row number, so they are converted into scratch space.

Only `table.py`, `store.py` and `dates.py` may be imported by a job that reads no table. The others import pyarrow.
"""
