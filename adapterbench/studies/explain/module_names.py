"""Groups modules by their names: by type, such as q_proj, and by layer."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

Groups = dict[str, list[int]]


def by_type(names: Sequence[str]) -> Groups:
    """A type is the name's last word, or all after the layer where that word has two meanings."""
    paths = [re.sub(r"^(.*\.)?\d+\.(?=.*[^\d.])", "", name) for name in names]
    words = {path: re.sub(r"^.*\.(?=\d*[^\d.])", "", path) for path in paths}
    meanings = Counter(words.values())
    return _groups(words[path] if meanings[words[path]] == 1 else path for path in paths)


def by_layer(names: Sequence[str]) -> Groups:
    """A layer is the name up to its first number. A module outside all layers stands alone."""
    return _groups(re.sub(r"(^|\.)(\d+)\..*", r"\1\2", name, count=1) for name in names)


def _groups(keys: Iterable[str]) -> Groups:
    groups: Groups = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups
