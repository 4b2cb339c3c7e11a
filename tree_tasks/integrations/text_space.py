"""A Gymnasium space for observations with any names, which also works across processes."""

import multiprocessing
from ctypes import Array, c_char
from types import ModuleType

from gymnasium import spaces
from gymnasium.vector.utils import create_shared_memory, read_from_shared_memory, write_to_shared_memory


class AnyText(spaces.Text):
    """It holds every text up to its length. `sample` and `flatten` know only the letters of its charset."""

    def contains(self, x: object) -> bool:
        return isinstance(x, str) and len(x) <= self.max_length


@create_shared_memory.register(AnyText)
def _create(space: AnyText, n: int = 1, ctx: ModuleType = multiprocessing) -> list[Array[c_char]]:
    return [ctx.RawArray(c_char, 4 * space.max_length + 1) for _ in range(n)]


@write_to_shared_memory.register(AnyText)
def _write(space: AnyText, index: int, text: str, memory: list[Array[c_char]]) -> None:
    memory[index].value = text.encode()


class _SharedTexts:
    """`AsyncVectorEnv` reads shared memory only once, and then copies what it got at each step."""

    def __init__(self, space: AnyText, memory: list[Array[c_char]], n: int = 1) -> None:
        self._memory = memory

    def __getitem__(self, index: int) -> str:
        return self._memory[index].value.decode()

    def __len__(self) -> int:
        return len(self._memory)

    def __deepcopy__(self, _: object) -> tuple[str, ...]:
        return tuple(self[index] for index in range(len(self)))


read_from_shared_memory.register(AnyText, _SharedTexts)  # type: ignore[arg-type]
