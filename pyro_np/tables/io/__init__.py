"""Reading and writing table files, and converting between a column's cells and float64."""
