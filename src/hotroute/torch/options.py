"""What `torch.compile(..., options={...})` may hold."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from hotroute.backends import knob_set, parse_device
from hotroute.core.errors import Error


@dataclass(frozen=True)
class BackendOptions:
    """Each means what it does to `hotroute.build`. `strict` also makes it an error to leave a graph to PyTorch."""

    device: str = "auto"
    precision: str = "fp32"
    route: str = ""
    strict: bool = False
    frozen: bool = False
    """The user's promise that no weight changes. Calls then do not wait for the GPU."""

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> BackendOptions:
        kinds = {field.name: type(field.default) for field in fields(cls)}
        for name, value in options.items():
            if name not in kinds:
                raise Error(f"The hotroute backend has no option {name!r}; it has {', '.join(kinds)}")
            if not isinstance(value, kinds[name]):
                raise Error(f"The option {name!r} must be a {kinds[name].__name__}, not {value!r}")
        return cls(**options)

    def device_for(self, tensors: Any) -> str:
        """The engine's device, for tensors on that `torch.device`. Settings that it lacks are refused here."""
        native, asked = parse_device(str(tensors)), parse_device(self.device)
        device = native if asked == "auto" else asked
        if native != ("cpu" if device == "sim" else device):
            raise Error(f"The option device={self.device!r} does not suit tensors on {tensors}; move the model")
        knobs = knob_set(device)
        knobs.parse(self.route)
        knobs["precision"].parse(self.precision)
        return device
