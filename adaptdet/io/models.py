"""The model file: safetensors, with its kind, format version and settings as JSON in the metadata."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from adaptdet_runtime.detection.model import CHECKSUM_BLANK, FORMAT_VERSION, embed_checksum, verify_checksum
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import write_atomically

BUNDLED_WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"


@dataclass(frozen=True, eq=False)
class ModelFile:
    """The content of a model file. `read` migrates earlier formats."""

    kind: str
    tensors: dict[str, Tensor]
    description: dict[str, Any]  # Anything JSON can hold.

    def to_bytes(self) -> bytes:
        """Serialise the model, with its checksum embedded."""
        header = {"kind": self.kind, "format_version": FORMAT_VERSION, "checksum": CHECKSUM_BLANK, **self.description}
        tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in self.tensors.items()}
        # One metadata entry, because safetensors orders several at random and equal models should be equal files.
        return embed_checksum(save(tensors, {"adaptdet": json.dumps(header, sort_keys=True)}))

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 of the serialised model."""
        return hashlib.sha256(self.to_bytes()).hexdigest()

    def write(self, path: Path | str) -> None:
        """Write the file atomically."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(self.to_bytes())

    @classmethod
    def read(cls, path: Path | str) -> "ModelFile":
        """Read a model file of any released format.

        Raises:
            InputError: the file is missing, damaged, or of a newer format.
        """
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})["adaptdet"])
                # Copies, so that the file may be replaced while the model is in use.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            kind = header.pop("kind")
            version = int(header.pop("format_version"))
        except FileNotFoundError:
            raise InputError(f"The model file {path} does not exist.") from None
        except (SafetensorError, OSError, KeyError, ValueError, TypeError, AttributeError):
            raise InputError(f"{path} is not an adaptdet model, or is damaged.") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has model format {version}, newer than {FORMAT_VERSION}. Upgrade adaptdet.")
        if version > 1 or "checksum" in header:
            verify_checksum(Path(path).read_bytes(), str(header.pop("checksum", "missing")), path)
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError(f"{path} is damaged: some of its weights are not finite numbers.")
        tensors = {
            name: tensor.float() if tensor.dtype == torch.float16 else tensor for name, tensor in tensors.items()
        }
        return cls(kind, tensors, header) if version > 1 else _migrate_format_1(cls(kind, tensors, header))


def _migrate_format_1(file: ModelFile) -> ModelFile:
    """Rename the kind `net` to `net1`, in ensembles too, since format 1 has another network architecture."""

    def rename_kinds(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        return {key: "net1" if (key, value) == ("kind", "net") else rename_kinds(value) for key, value in node.items()}

    return ModelFile("net1" if file.kind == "net" else file.kind, file.tensors, rename_kinds(file.description))


def add_key_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors under the keys PREFIX.NAME."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def extract_key_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose keys start with PREFIX., with that prefix removed."""
    return {
        name.removeprefix(f"{prefix}."): tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")
    }
