"""The arguments of a command line as a result keeps them, so that a reader can measure it again."""

import re
import shlex
from collections.abc import Sequence

from adapterbench.engines.vllm import flags
from adapterbench.settings.servers import ServerOptions

_ONLY_OF_THE_OUTPUT = ("--json", "--markdown", "--verbose", "-v", "--keep-text")
# A second run must not write to the same place.
_WRITING = ("--write", "--save-outputs")
_ADDRESSES = ("--endpoint", "--base-endpoint")


def repeatable(arguments: Sequence[str]) -> list[str]:
    """Returns the arguments without those that only direct the output, and without any key."""
    words = []
    for argument in arguments:
        words += argument.split("=", 1) if argument.startswith("--") else [argument]
    kept = []
    for option, word in zip(["", *words], words, strict=False):
        if word in (*_ONLY_OF_THE_OUTPUT, *_WRITING) or option in _WRITING:
            continue
        if option in _ADDRESSES:
            # This drops a user and a password before the host, and a query after the path.
            kept.append(re.sub(r"(?<=//)[^/]*@|\?.*", "", word))
        elif option == "--vllm-args":
            given = flags.users_flags(ServerOptions(vllm_args=word).vllm_words())
            kept.append(shlex.join(flags.as_words(flags.without_secrets(given))))
        else:
            kept.append(word)
    return kept
