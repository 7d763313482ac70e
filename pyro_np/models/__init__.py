"""Neural processes: the one model and guide, and the architectures that supply their networks."""

from .attentive import TNP, AttnCNP, AttnNP
from .conditioned import Conditioned
from .convolutional import ConvCNP, ConvNP
from .linear import LinearNP
from .pooled import CNP, NP
from .prediction import Prediction
from .process import NeuralProcess
from .program import ProgramNP
from .scaling import ScaledBatch

#: The networks that are built from sizes alone. A `ProgramNP` needs its program.
MODELS: frozendict[str, type[NeuralProcess]] = frozendict(
    {
        "cnp": CNP,
        "np": NP,
        "attn-cnp": AttnCNP,
        "attn-np": AttnNP,
        "conv-cnp": ConvCNP,
        "conv-np": ConvNP,
        "tnp": TNP,
        "linear-np": LinearNP,
    }
)

__all__ = [
    "CNP",
    "MODELS",
    "NP",
    "TNP",
    "AttnCNP",
    "AttnNP",
    "Conditioned",
    "ConvCNP",
    "ConvNP",
    "LinearNP",
    "NeuralProcess",
    "Prediction",
    "ProgramNP",
    "ScaledBatch",
]
