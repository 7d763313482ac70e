"""`save` and `load` lose no data, under concurrent access and with invalid directories."""

import json
import re
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import pyro_np as pnp
from tests.support import SineTasks, fit_briefly, flatten_parameters, make_network, raise_interrupt


def test_load_retries_when_the_weights_are_replaced_concurrently(tmp_path, monkeypatch):
    pnp.save(tmp_path, make_network())
    new_net = make_network()
    original_read_bytes = Path.read_bytes
    first_read = threading.Lock()

    def save_before_first_read(path):
        if path.suffix == ".safetensors" and first_read.acquire(blocking=False):
            pnp.save(tmp_path, new_net)
        return original_read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", save_before_first_read)
    assert torch.equal(flatten_parameters(pnp.load(tmp_path)), flatten_parameters(new_net))


def test_save_retries_a_rename_after_a_windows_permission_error(tmp_path, monkeypatch):
    original_replace = Path.replace
    errors = [PermissionError(), PermissionError()]

    def replace_after_errors(path, target):
        if errors:
            raise errors.pop()
        return original_replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_after_errors)
    net = make_network()
    pnp.save(tmp_path, net)
    assert torch.equal(flatten_parameters(pnp.load(tmp_path)), flatten_parameters(net))


def test_saving_a_loaded_model_preserves_its_guide_and_its_run_state(tmp_path):
    net = make_network()
    guide = pnp.guides.OnPrior(net)
    run_directory = tmp_path / "run"
    with suppress(KeyboardInterrupt):
        fit_briefly(net, SineTasks(), None, guide, out=run_directory, callback=raise_interrupt)
    for directory in run_directory, tmp_path / "copy":
        pnp.save(directory, pnp.load(run_directory))
        assert torch.equal(flatten_parameters(pnp.load_guide(directory, net)), flatten_parameters(guide))
    assert json.loads((run_directory / "model.json").read_text())["run"]["step"] == 2


def test_manifest_of_another_library_is_never_overwritten(tmp_path):
    content = '{"format": "layers-model", "modelTopology": {}}'
    (tmp_path / "model.json").write_text(content)
    with pytest.raises(ValueError, match="is not pyro_np's"):
        pnp.save(tmp_path, make_network())
    with pytest.raises(ValueError, match="is not pyro_np's"):
        fit_briefly(make_network(), SineTasks(), out=tmp_path, overwrite=True)
    assert (tmp_path / "model.json").read_text() == content


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_submodule_is_saved_under_its_original_name(tmp_path):
    net = make_network()
    net.decoder = torch.compile(net.decoder, backend="eager")
    pnp.save(tmp_path, net)
    assert torch.equal(flatten_parameters(pnp.load(tmp_path)), flatten_parameters(net))
    pnp.load(tmp_path, into=net)


@pytest.mark.parametrize(
    ("name", "option"), [("np", "width"), ("tnp", "layers"), ("linear-np", "waves"), ("conv-cnp", "width")]
)
def test_edited_size_is_rejected_before_any_allocation(tmp_path, name, option):
    pnp.save(tmp_path, make_network(name))
    manifest = tmp_path / "model.json"
    manifest.write_text(re.sub(rf'"{option}": \d+', f'"{option}": 65536', manifest.read_text()))
    allocated_names = []

    def record_allocation(module, name, parameter):
        if parameter is not None and not parameter.is_meta:
            allocated_names.append(name)

    hook = torch.nn.modules.module.register_module_parameter_registration_hook(record_allocation)
    with hook, pytest.raises(ValueError):
        pnp.load(tmp_path)
    assert not allocated_names
