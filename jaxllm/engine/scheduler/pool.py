"""Which cells of a pool are in use, and which are handed out next."""

import numpy as np
from jaxtyping import Int

Cells = Int[np.ndarray, " cells"]


class Pool:
    """A row fills its last page and then opens the lowest empty one.

    So rows lie in long runs, and the top of a pool is never touched until it is needed. When empty
    pages run out, any free cell will do.
    """

    def __init__(self, size: int, page_size: int) -> None:
        self.size = self.free = 0
        self._page_size = page_size
        self.users = np.zeros(0, np.int32)  # how many rows list each cell
        self._open = bytearray()  # for each page, whether any of its cells is in use
        self.grow(size)

    def grow(self, size: int) -> None:
        pages = -(-size // self._page_size)
        users, self.users = self.users, np.zeros(pages * self._page_size, np.int32)
        self.users[: len(users)] = users
        self._open += bytes(pages - len(self._open))
        self.size, self.free = size, self.free + size - self.size

    def take(self, count: int, last: int) -> list[int]:
        """Free cells for a row whose last cell is `last`, or -1."""
        assert count <= self.free
        users, page_size, cells = self.users.data, self._page_size, []
        for _ in range(count):
            last += 1
            if not last % page_size or last >= self.size or users[last]:
                page = self._open.find(0)
                last = page * page_size if page >= 0 else int(self.users.argmin())
            users[last] = self._open[last // page_size] = 1
            cells.append(last)
        self.free -= count
        return cells

    def hold(self, cells: Cells) -> None:
        """One more row lists these cells. Here and in `release`, -1 is passed over."""
        self.users[cells[cells >= 0]] += 1

    def release(self, cells: Cells) -> None:
        cells = cells[cells >= 0]
        self.users[cells] -= 1
        freed = cells[self.users[cells] == 0]
        self.free += len(freed)
        pages = freed // self._page_size
        in_use = self.users.reshape(-1, self._page_size)[pages].any(1)
        np.frombuffer(self._open, bool)[pages] = in_use
