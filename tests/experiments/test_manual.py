"""The manual reports the stored results, and those belong to the current studies."""

import pytest

from experiments import manual, records, tables
from experiments.studies import STUDIES


@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.parametrize("published", [False, True])
def test_run_keys_are_unique_and_cover_the_stored_results(name, published):
    runs = STUDIES[name].get_runs(published)
    keys = {run.key for run in runs}
    assert len(keys) == len(runs)

    stored = records.read_results(f"{name}-paper" if published else name)
    assert {result["key"] for result in stored} <= keys
    examples = [example for result in stored for example in result["examples"].values()]
    assert not any("original" in example.get("rows", []) for example in examples)


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_generated_blocks_match_the_stored_results(page):
    text = page.read_text(encoding="utf-8")
    assert manual.render_page(text) == text


def test_stale_block_is_regenerated():
    table = tables.table(records.read_results("tables"))
    template = "before\n<!-- tables -->\n{}<!-- end -->\nafter\n"
    assert manual.render_page(template.format("stale\n")) == template.format(f"\n{table}\n\n")
