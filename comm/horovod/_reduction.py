"""How a tape or a Keras optimizer reduces its gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from accl.errors import InvalidArgumentError
from accl.horovod._compression import Compressor
from accl.horovod._engine.request import Call
from accl.horovod._groups import Groups
from accl.horovod.common.process_sets import ProcessSet, global_process_set, members_of


@dataclass
class Reduction:
    call: Call
    process_set: ProcessSet = global_process_set
    compression: type[Compressor] = Compressor
    sparse_as_dense: bool = False
    groups: Groups = None
    scale_local_gradients: bool = True
    device_dense: str = ""
    device_sparse: str = ""
    # The variables that each rank trains by itself, by identity.
    local: dict[int, Any] = field(default_factory=dict)

    def keep_local(self, variable: Any) -> None:
        self.local[identity(variable)] = variable

    def apply(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        names: Sequence[str],
        reduce: Callable[["Reduction", list[Any], list[Any], list[str]], list[Any]],
        scale: Callable[[Any, float], Any],
    ) -> list[Any]:
        """`reduce` gets the gradients that ranks share, with their variables and names."""
        size = len(members_of(self.process_set))
        results = list(gradients)
        shared = []
        for place, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            if gradient is None:
                continue
            if identity(variable) not in self.local:
                shared.append(place)
            elif self.scale_local_gradients:
                results[place] = scale(gradient, 1 / size)
        if shared and size > 1 and self.process_set.included():
            chosen = ([row[place] for place in shared] for row in (gradients, variables, names))
            for place, reduced in zip(shared, reduce(self, *chosen), strict=True):
                results[place] = reduced
        return results


def identity(variable: Any) -> int:
    """A Keras variable on TensorFlow is the same as the tf.Variable that it holds."""
    held = getattr(variable, "_value", None)
    return id(held if hasattr(held, "assign") else variable)


def gradient_name(place: int, variable: Any) -> str:
    """Without its layer's name, which Keras numbers by what else the process has built."""
    name = variable.name if hasattr(variable, "assign") else "tensor"
    return f"gradient {place} ({name.rpartition('/')[2].partition(':')[0]})"


def local_variables(layers: Any) -> list[Any]:
    """The trainable variables of a layer, or of a list of layers."""
    listed = [layers] if hasattr(layers, "trainable_weights") else list(layers or ())
    if not all(hasattr(layer, "trainable_weights") for layer in listed):
        raise InvalidArgumentError("local_layers must be a Keras layer, or a list of them")
    return [variable for layer in listed for variable in layer.trainable_weights]
