"""Users' own series, from a DataFrame or a file in long form. pandas loads when a table is read."""

from .io.writing import write_table
from .predictions import predict_table, sample_table
from .table import Columns, Table
from .tasks import TableTasks

__all__ = ["Columns", "Table", "TableTasks", "predict_table", "sample_table", "write_table"]
