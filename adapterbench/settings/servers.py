"""The command line's options for a server. A folder may be a stranger's, so it can name none."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from adapterbench.errors import InputError
from adapterbench.settings.layers import Layer


@dataclass(frozen=True)
class ServerOptions:
    program: str | None = None
    """The llama.cpp server to start, from `--llama-server`."""
    vllm: str | None = None
    """The vLLM to start, from `--vllm`."""
    vllm_args: str | None = None
    """The user's own flags for it, as they would be typed."""
    url: str | None = None
    """A server that is already running, from `--endpoint`."""
    base_name: str | None = None
    adapter_names: Sequence[str] = ()
    key_variable: str | None = None
    """The environment variable that holds the endpoint's key. No other key is ever sent."""
    base_url: str | None = None
    """A second server, with LoRA off. It gets the same key."""

    def layers(self, needs_base_name: bool = True) -> list[Layer]:
        """Returns the layer that sets the engine which these options imply, if they imply one.

        Raises `InputError` for options that do not fit together.
        """
        implied = {
            "--endpoint": (self.url, "endpoint"),
            "--llama-server": (self.program, "llama.cpp"),
            "--vllm" if self.vllm else "--vllm-args": (self.vllm or self.vllm_args, "vllm"),
        }
        layers = [
            Layer(option, {"engine": engine})
            for option, (value, engine) in implied.items()
            if value is not None
        ]
        if len(layers) > 1:
            raise InputError(f"{layers[0].source} and {layers[1].source} are both set. Keep one.")
        self._check_endpoint(needs_base_name)
        self.vllm_words()
        return layers

    def vllm_words(self) -> list[str]:
        try:
            return shlex.split(self.vllm_args or "")
        except ValueError as error:
            raise InputError(f"--vllm-args: {error}.") from None

    def _check_endpoint(self, needs_base_name: bool) -> None:
        if self.url is None:
            if self.base_name or self.adapter_names or self.key_variable or self.base_url:
                raise InputError(
                    "--base-name, --adapter-name, --api-key-env and --base-endpoint need "
                    "--endpoint URL."
                )
            return
        if needs_base_name and not (self.base_name and self.adapter_names):
            raise InputError("--endpoint needs --base-name and --adapter-name, as served.")
        if not self.adapter_names:
            raise InputError("--endpoint needs --adapter-name, as served.")
        _check_address("--endpoint", self.url)
        if self.base_url is not None:
            _check_address("--base-endpoint", self.base_url)
        if self.key_variable is not None and not self.key():
            # The name is not repeated, since it may be the key itself.
            raise InputError("--api-key-env: no such variable is set. Give its name, without a $.")

    def key(self) -> str:
        return os.environ.get(self.key_variable or "", "").strip()


def _check_address(option: str, url: str) -> None:
    """Checks a server's URL. The errors do not repeat it, since it may hold a password."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{option}: give an address such as http://localhost:8000.")
    if "@" in parts.netloc or parts.query:
        raise InputError(f"{option}: give no password or query. For a key, use --api-key-env.")
