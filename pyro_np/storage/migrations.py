"""Every migration between saved formats. Each takes a manifest and its tensors to the next format, in memory.

The tables here describe the old formats, so they do not follow the package's current ones.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

type Manifest = dict[str, Any]
type Tensors = dict[str, Tensor]

# Format 1 stored a table model's form and outcome as indices into these.
_FORMAT_1_FORMS = ("flexible", "GP", "mixed model")
_FORMAT_1_OUTCOMES = ("real", "positive", "count", "binary", "share")
_FORMAT_1_COLUMN_FIELDS = ("task", "x", "y", "x_types", "covariates", "origin")
#: The most context rows of a series that a table's training tasks had.
_FORMAT_1_MAX_CONTEXT = 128
#: An image model's run had this many gradient steps at this rate by default, after its factor analysis.
_FORMAT_1_IMAGE_STEPS = 10
_FORMAT_1_FINE_TUNING_RATE = 1e-4
#: `LinearNP`'s tensors: each old name or prefix, and the new one. None marks what the config now holds.
_FORMAT_2_NAMES: frozendict[str, str | None] = frozendict(
    {
        "layout": None,
        "basis.sizes": None,
        "basis.changing": None,
        "basis.logits": "quadrature.logits",
        "basis.values": "quadrature.values",
        "basis.near": "basis.frequencies",
        "basis.far": "basis.coarse_frequencies",
        "basis.seasons": "basis.log_frequency_quantiles",
        "basis.direct": "basis.hypernetwork.linear_head",
        "basis.bent": "basis.hypernetwork.mlp_head",
        "basis.first": "basis.local_network.input_layer",
        "basis.second": "basis.local_network.hidden_layer",
        "basis.last": "basis.local_network.output_layer",
        "basis.noises": "basis.noise_scales",
        "basis.bases": "basis.loadings",
        "basis.settings": "basis.whitened_hyperparameters",
        "basis.mixing": "basis.output_mixing",
        "basis.warp": "basis.warp_strength",
        "basis.frequency": "basis.seasonal_frequencies",
        "basis.mean": "basis.population_mean",
        "basis.root": "basis.population_root",
        "sites.direct": "site_head.linear_head",
        "sites.bent": "site_head.mlp_head",
        "sites.shared": "site_head.shared_loadings",
        "sites.shift": "site_head.shift",
        "sites.scale": "site_head.scale",
    }
)


def migrate_format_1(manifest: Manifest, tensors: Tensors) -> tuple[Manifest, Tensors]:
    """Format 2 names `LinearNP`'s parts in its config, and keeps a table's schema outside `provenance`."""
    source = manifest["provenance"].get("source", {})
    if "columns" in source:
        _add_table_schema(manifest, source, tensors.get("network/basis.changing"))
    if "network/layout" not in tensors:
        return manifest | {"format": 2}, tensors
    state = {name.removeprefix("network/"): tensor for name, tensor in tensors.items()}
    config = manifest["network"]["config"]
    config |= _describe_linear_parts(state, config.get("noise") != "homoskedastic", source)
    if "run" in manifest:
        _migrate_linear_run(manifest["run"], config)
    if config["basis"]["class"] == "FourierBasis":
        tensors.pop("network/basis.seasons", None)
    if config["basis"]["class"] == "MixedEffectsBasis":
        season_count = len(config["basis"]["config"]["num_harmonics"])
        tensors["network/basis.frequency"] = tensors["network/basis.frequency"].repeat(season_count)
    renamed = {_rename_linear_tensor(name): tensor for name, tensor in tensors.items()}
    return manifest | {"format": 2}, {name: tensor for name, tensor in renamed.items() if name is not None}


def _add_table_schema(manifest: Manifest, source: dict[str, Any], time_varying_inputs: Tensor | None) -> None:
    columns = dict(zip(_FORMAT_1_COLUMN_FIELDS, source["columns"], strict=False))
    columns["time_zones"] = ["UTC" if x_type == "date" else None for x_type in columns["x_types"]]
    if time_varying_inputs is not None:
        input_names = list(columns["x"])
        for name, encoding in columns.get("covariates", {}).items():
            is_one_hot = isinstance(encoding, list) and len(encoding) != 2
            input_names += [name] * (len(encoding) if is_one_hot else 1)
        varying_names = {input_names[index] for index in time_varying_inputs.tolist()}
        columns["time_varying"] = [name for name in columns.get("covariates", {}) if name in varying_names]
    fields = {
        "columns": columns,
        "read_options": source.get("options") or {},
        "outcome": source.get("outcome", "real"),
        "season": source.get("season"),
        "x_gaps": source.get("x_gaps"),
        "seen": source["seen"],
    }
    manifest["schema"] = {"class": "TableSchema", "fields": fields}
    context = (manifest.get("ranges") or {}).get("context", [0, _FORMAT_1_MAX_CONTEXT])
    manifest["ranges"] = {"x": source["x_range"], "y": source["y_range"], "context": context}


def _describe_linear_parts(state: Tensors, heteroskedastic: bool, source: dict[str, Any]) -> dict[str, Any]:
    x_dim = len(state["scaling.x_shift"])
    y_dim = len(state["scaling.y_shift"])
    num_nodes, height, width, num_components, rank = state["layout"].tolist()
    quadrature = _describe_part("SobolQuadrature", num_nodes=num_nodes)
    common: dict[str, Any] = {"y_dim": y_dim, "heteroskedastic": heteroskedastic}
    if "basis.sizes" in state:
        form, outcome, num_frequencies, num_population_frequencies, num_harmonics, _ = state["basis.sizes"].tolist()
        basis = _describe_part(
            "MixedEffectsBasis",
            x_dim=x_dim,
            form=_FORMAT_1_FORMS[form],
            outcome=_FORMAT_1_OUTCOMES[outcome],
            num_frequencies=num_frequencies,
            num_population_frequencies=num_population_frequencies,
            num_harmonics=[num_harmonics] if num_harmonics else [],
            time_varying_inputs=state["basis.changing"].tolist(),
            **common,
        )
        return {"basis": basis, "quadrature": quadrature, "estimator": "variational-em"}
    if "basis.bases" in state:
        basis = _describe_part(
            "PixelBasis", height=height, width=width, num_components=num_components, rank=rank, **common
        )
        quadrature = _describe_part("LearnedComponents", num_nodes=num_components, u_dim=0)
        return {"basis": basis, "quadrature": quadrature, "estimator": "factor-analysis"}
    sizes = _infer_fourier_sizes(state, x_dim, y_dim)
    basis_class = "PeriodicBasis" if state["basis.seasons"].any() else "FourierBasis"
    parts = {"basis": _describe_part(basis_class, x_dim=x_dim, **sizes, **common), "quadrature": quadrature}
    if "basis.logits" in state:
        parts["quadrature"] = _describe_part("LearnedComponents", num_nodes=num_nodes, u_dim=sizes["u_dim"])
    if "sites.shared" in state:
        head_sizes = {"u_dim": sizes["u_dim"], "rank": sizes["rank"], "num_shared": state["sites.shared"].shape[1]}
        parts["site_head"] = _describe_part("SiteHead", sites=source["sites"], **head_sizes)
    return parts


def _infer_fourier_sizes(state: Tensors, x_dim: int, y_dim: int) -> dict[str, int]:
    """Format 1 did not record the sizes that `fit` chose, so they are solved from the layers' shapes."""
    hypernetwork_size, u_dim = state["basis.direct.weight"].shape
    local_size, width = state["basis.last.weight"].shape
    num_frequencies = len(state["basis.near"])
    num_processes = min(y_dim, 4)
    size_per_process = 3 * x_dim + num_frequencies + y_dim + 5
    other_size = num_processes * size_per_process + y_dim * x_dim + x_dim + 2 * width + 1
    num_likelihood_inputs = (hypernetwork_size - other_size) // y_dim
    return {
        "u_dim": u_dim,
        "num_frequencies": num_frequencies,
        "rank": local_size // y_dim - num_likelihood_inputs - 1,
        "width": width,
        "num_likelihood_parameters": num_likelihood_inputs - 1,
    }


def _describe_part(class_name: str, **config: Any) -> dict[str, Any]:
    return {"class": class_name, "built_in": True, "config": config, "selected": True}


def _migrate_linear_run(run: dict[str, Any], config: dict[str, Any]) -> None:
    """Tables and images were fitted before their run's first step, so a default run of either is complete."""
    settings = run["settings"]
    is_table = config["basis"]["class"] == "MixedEffectsBasis" and "columns" in settings
    is_image = config["basis"]["class"] == "PixelBasis"
    if is_image and settings["adam_rate"] == _FORMAT_1_FINE_TUNING_RATE:
        del settings["adam_rate"]
    if is_table or (is_image and settings["steps"] == _FORMAT_1_IMAGE_STEPS and run["earlier_steps"] == 0):
        run |= {"finished": True, "initialize": True}
        for name in "steps", "adam_rate", "objective":
            settings.pop(name, None)


def _rename_linear_tensor(name: str) -> str | None:
    for old, new in _FORMAT_2_NAMES.items():
        if name == f"network/{old}" or name.startswith(f"network/{old}."):
            return None if new is None else name.replace(old, new, 1)
    return name


#: From each old format to the next.
MIGRATIONS: frozendict[int, Callable[[Manifest, Tensors], tuple[Manifest, Tensors]]] = frozendict({1: migrate_format_1})
