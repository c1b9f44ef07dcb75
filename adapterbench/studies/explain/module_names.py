"""Groups modules by their names: by type, such as q_proj, and by layer."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

Groups = dict[str, list[int]]


def by_type(names: Sequence[str]) -> Groups:
    """Returns the indices of the modules of each type.

    A type is the name's last word. If that word has two meanings, it is all that follows the layer.
    """
    # "model.layers.3.mlp.up_proj" has the path "mlp.up_proj" and the word "up_proj".
    paths = [re.sub(r"^(.*\.)?\d+\.(?=.*[^\d.])", "", name) for name in names]
    words = {path: re.sub(r"^.*\.(?=\d*[^\d.])", "", path) for path in paths}
    meanings = Counter(words.values())
    return _groups(words[path] if meanings[words[path]] == 1 else path for path in paths)


def by_layer(names: Sequence[str]) -> Groups:
    """Returns the indices of the modules in each layer.

    A layer is the name up to its first number. A module outside all layers stands alone.
    """
    return _groups(re.sub(r"(^|\.)(\d+)\..*", r"\1\2", name, count=1) for name in names)


def _groups(keys: Iterable[str]) -> Groups:
    groups: Groups = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups
