"""One command for each study and benchmark: `python -m experiments NAME`."""
