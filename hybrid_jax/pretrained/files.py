"""The safetensors files of a Hugging Face folder."""

import pathlib
from typing import NamedTuple

import numpy as np
import safetensors

from hybrid_jax import hub
from hybrid_jax.options import ConfigError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
PATTERNS = ["config.json", _WHOLE, _INDEX, "model-*.safetensors"]  # All that is ever downloaded.


class Tensor(NamedTuple):
    file: pathlib.Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        # Opened each time, so that no more than one tensor's pages stay mapped.
        with safetensors.safe_open(self.file, "numpy") as file:
            return file.get_tensor(self.name)


def tensors(folder: pathlib.Path) -> dict[str, Tensor]:
    """By name. Only the files' headers are read."""
    if (folder / _WHOLE).exists():
        names = {_WHOLE}
    elif (folder / _INDEX).exists():
        names = set(hub.read_json(folder / _INDEX).get("weight_map", {}).values())
    else:
        raise ConfigError(
            f"{folder} has neither {_WHOLE} nor {_INDEX}. Pickled weights are never opened, "
            "because they can run code: convert them with transformers' save_pretrained."
        )
    found: dict[str, Tensor] = {}
    for path in (folder / name for name in sorted(names)):
        if path.parent != folder or not path.is_file():
            raise ConfigError(f"{_INDEX} names {path}, which is not a file in its folder.")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                for name in file.offset_keys():
                    if name in found:
                        raise ConfigError(f"{name} is in both {found[name].file} and {path}.")
                    view = file.get_slice(name)
                    found[name] = Tensor(path, name, tuple(view.get_shape()), view.get_dtype())
        except safetensors.SafetensorError as error:
            raise ConfigError(f"{path} is damaged or incomplete: {error}.") from error
    return found
