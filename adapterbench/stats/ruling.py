"""The verdict of every gate: yes, no, or could not tell."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce


@dataclass(frozen=True)
class Ruling:
    """A verdict with its reasons. With none, it is yes. Combine several with `&` or `all_of`."""

    failures: tuple[str, ...] = ()
    """Why it is no. One failure outweighs any doubt."""
    doubts: tuple[str, ...] = ()
    """Why something could not be judged."""

    @classmethod
    def no(cls, reason: str) -> "Ruling":
        return cls(failures=(reason,))

    @classmethod
    def could_not_tell(cls, reason: str) -> "Ruling":
        return cls(doubts=(reason,))

    @classmethod
    def all_of(cls, rulings: Iterable["Ruling"]) -> "Ruling":
        return reduce(cls.__and__, rulings, cls())

    def __and__(self, other: "Ruling") -> "Ruling":
        return Ruling(
            failures=tuple(dict.fromkeys(self.failures + other.failures)),
            doubts=tuple(dict.fromkeys(self.doubts + other.doubts)),
        )

    def __bool__(self) -> bool:
        raise TypeError("A ruling has three values. Ask for is_yes.")

    @property
    def is_yes(self) -> bool:
        return not (self.failures or self.doubts)

    @property
    def as_json(self) -> bool | None:
        """True for yes, False for no, and None for could not tell."""
        if self.failures:
            return False
        return None if self.doubts else True


YES = Ruling()
