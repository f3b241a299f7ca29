"""The rows that nobody runs in. They keep finished requests, and snapshots of running ones."""

from collections.abc import Iterable

from jaxllm.engine.scheduler.table import Table


class IdleRows:
    """A snapshot is a row like any other: it shares its cells, and has a recurrent state.

    So one order of eviction serves for both, and the number of rows bounds their memory.
    """

    def __init__(self, table: Table, window_sizes: Iterable[int] = ()) -> None:
        self.table = table
        self.rows = list(range(table.rows))  # least recently used first
        self._window_sizes = list(window_sizes)  # that the window pool may grow to

    def next(self) -> int:
        """The row whose loss costs least."""
        return min(self.rows, key=lambda row: self.table.lengths[row] > 0)

    def touch(self, row: int) -> None:
        self.rows.remove(row)
        self.rows.append(row)

    def evict(self, row: int) -> None:
        """It is the next to be used, since its state's memory is resident already."""
        self.table.truncate(row, 0)
        self.rows.remove(row)
        self.rows.insert(0, row)

    def free_cells(self, count: int, in_window: int | None = None) -> bool:
        """Evicts rows until `count` cells are free, and says whether they are.

        The window pool, of which `in_window` cells are wanted, grows if that is not enough.
        """
        pools, wanted = self.table.pools, (count, count if in_window is None else in_window)

        def short() -> list[bool]:
            return [pool.free < cells for pool, cells in zip(pools, wanted, strict=False)]

        for row in self.rows:
            if not any(short()):
                return True
            self.table.truncate(row, 0)
        while short() == [False, True] and self._window_sizes:
            self.table.grow(self._window_sizes.pop(0))
        return not any(short())

    def snapshots(self, row: int) -> dict[int, int]:
        """By length, the idle rows that hold a start of `row`."""
        found = (other for other in self.rows if self.table.begins(row, other))
        return dict(sorted((self.table.lengths[other], other) for other in found))

    def keep(self, row: int, length: int) -> None:
        """Takes a snapshot of the start of a row, unless there is one."""
        if (snapshot := self.snapshots(row).get(length)) is None:
            self.table.share(row, snapshot := self.next(), length)
        self.touch(snapshot)

    def drop(self, row: int, length: int) -> None:
        if (snapshot := self.snapshots(row).get(length)) is not None:
            self.evict(snapshot)

    def rewind(self, row: int, length: int) -> int:
        """Cuts a row back, and says how far: a recurrent state returns to its last snapshot."""
        source = row
        if self.table.recurrent and length < self.table.lengths[row]:
            snapshots = self.snapshots(row) | {0: row}
            length = max(each for each in snapshots if each <= length)
            source = snapshots[length]
        self.table.share(source, row, min(length, self.table.lengths[row]))
        return self.table.lengths[row]
