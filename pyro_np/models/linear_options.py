"""`LinearNP`'s shorthand options, and the parts that they build."""

from dataclasses import dataclass, fields
from typing import Any

from ..bases import Basis, FourierBasis, PeriodicBasis
from ..checks import check_minimum
from ..linear_gaussian import LearnedComponents, Quadrature, SobolQuadrature
from ..linear_gaussian.quadrature import DEFAULT_NUM_NODES

#: The options that configure a quadrature. The others configure a basis.
QUADRATURE_OPTIONS = ("nodes", "components")
_DEFAULT_RANK = 4


@dataclass(frozen=True)
class PartOptions:
    """The constructor options of `LinearNP` that size its parts. It documents them."""

    nodes: int | None = None
    u_dim: int = 3
    components: int | None = None
    waves: int | None = None
    rank: int | None = None
    width: int = 32
    seasonal: bool | None = None
    noise: str = "heteroskedastic"

    def __post_init__(self) -> None:
        sizes = dict(nodes=self.nodes, components=self.components, waves=self.waves, rank=self.rank)
        check_minimum(1, **{name: size for name, size in sizes.items() if size is not None})
        check_minimum(1, u_dim=self.u_dim, width=self.width)
        if self.nodes and self.components:
            raise ValueError(f"nodes is {self.nodes}; expected a network without components, which replace the nodes")

    @property
    def heteroskedastic(self) -> bool:
        return self.noise == "heteroskedastic"

    def check_only(self, used: tuple[str, ...], part: str) -> None:
        """Refuse any option that differs from its default and is not `used` by the `part` described."""
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name not in used and value != field.default:
                raise ValueError(f"{field.name} is {value!r}, which {part} does not use; expected it to be left out")

    def build_fourier_basis(
        self,
        x_dim: int,
        y_dim: int,
        num_likelihood_parameters: int,
        *,
        periodic: bool = False,
        default_num_frequencies: int | None = None,
        default_rank: int | None = None,
        per_input_lengthscales: bool = False,
        **basis_options: Any,
    ) -> FourierBasis:
        if self.seasonal and (x_dim > 1 or self.components):
            raise ValueError("seasonal expects one input and no components")
        basis_class = PeriodicBasis if periodic or self.seasonal else FourierBasis
        return basis_class(
            x_dim,
            y_dim,
            u_dim=self.u_dim + x_dim if per_input_lengthscales else self.u_dim,
            per_input_lengthscales=per_input_lengthscales,
            num_frequencies=self.waves or default_num_frequencies,
            rank=self.rank or default_rank or _DEFAULT_RANK,
            width=self.width,
            heteroskedastic=self.heteroskedastic,
            num_likelihood_parameters=num_likelihood_parameters,
            **basis_options,
        )

    def build_quadrature(self, basis: Basis, default_num_nodes: int = DEFAULT_NUM_NODES) -> Quadrature:
        if basis.num_components is not None:
            if self.nodes is not None:
                raise ValueError(
                    f"nodes is {self.nodes}, which {type(basis).__name__} does not use; expected components"
                )
            return LearnedComponents(self.components or basis.num_components)
        if self.components:
            return LearnedComponents(self.components, basis.u_dim)
        return SobolQuadrature(self.nodes or default_num_nodes)
