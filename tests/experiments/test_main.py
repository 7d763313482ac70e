"""`python -m experiments`: every study runs, and invalid arguments are rejected."""

import pytest

from experiments import records
from experiments.__main__ import main
from experiments.studies import STUDIES


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:numpy.core is deprecated")  # Raised by `neuralprocesses`, if it is installed.
@pytest.mark.parametrize("name", [*STUDIES, "speed"])
def test_smoke_size_fills_every_table_cell(name, tmp_path, capsys):
    main(name, "smoke", work=tmp_path)
    output = capsys.readouterr().out
    assert "| --- |" in output
    assert records.NOT_RUN not in output


def test_filter_that_matches_no_run_is_rejected(tmp_path):
    with pytest.raises(SystemExit, match="no run name matches 'rbf2'"):
        main("gp", "smoke", only="rbf2", work=tmp_path)


@pytest.mark.parametrize(
    ("name", "size", "device", "message"),
    [
        ("gp", "smoke", "gpu", "expected cpu, cuda"),
        ("gp", "smoke", "cuda:99", "cannot use"),
        ("tables", "standard", "cuda", "on the CPU only"),
    ],
)
def test_unusable_device_is_rejected(name, size, device, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main(name, size, work=tmp_path, device=device)
