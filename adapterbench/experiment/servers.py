"""What the command line says of a server. A folder is a stranger's, and can name none."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from adapterbench.errors import InputError
from adapterbench.experiment.layers import Layer

API_KEY = "OPENAI_API_KEY"


@dataclass(frozen=True)
class ServerOptions:
    program: str | None = None
    url: str | None = None
    base_name: str | None = None
    adapter_names: Sequence[str] = ()

    def layers(self) -> list[Layer]:
        """The engine that these options imply. Raises `InputError` for some that do not fit."""
        if self.url is None:
            if self.base_name or self.adapter_names:
                raise InputError("--base-name and --adapter-name need --endpoint URL.")
            return [Layer("--llama-server", {"engine": "llama.cpp"})] if self.program else []
        if self.program:
            raise InputError("--endpoint and --llama-server are both set. Keep one.")
        if not (self.base_name and self.adapter_names):
            raise InputError("--endpoint needs --base-name and --adapter-name, as served.")
        _check_address(self.url)
        return [Layer("--endpoint", {"engine": "endpoint"})]


def _check_address(url: str) -> None:
    """The errors do not repeat it, since it may hold a password."""
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound:
        raise InputError("--endpoint: give an address such as http://localhost:8000.")
    if "@" in parts.netloc or parts.query:
        raise InputError(f"--endpoint: give no password or query. Put a key in ${API_KEY}.")
