"""Keeps a generator's state after each prompt, so that a conversation's next turn reads only what is new."""

import dataclasses
from typing import Any

from omnijax.engine.pages import PagePool
from omnijax.engine.plan import StagePlan
from omnijax.engine.prefixes import Copy
from omnijax.engine.stream import GeneratorProgress
from omnijax.pallas_kernels import PAGE_ROWS


@dataclasses.dataclass(eq=False)
class _Entry:
    slot: int  # one of the plan's spare slots
    pages: list[int]  # Its last mark lies in the last one.
    keys: list[bytes]  # of its marks, shortest first


class TurnCache:
    """Starts a stream at the longest of its marks that an earlier prompt had too. It takes `PrefixCache`'s place.

    The stage rewinds, so an entry serves for every one of its marks, and no stream stops or waits for one.
    Entries keep only pages that no stream needs, and the one that was used longest ago is dropped first.
    """

    def __init__(self, plan: StagePlan, pages: PagePool) -> None:
        self._pages, self._free_slots = pages, list(range(plan.slots, plan.slots + plan.kept))
        self._entries: dict[_Entry, None] = {}  # last used last
        self._having: dict[bytes, list[_Entry]] = {}  # by the key of a mark
        self._starting: list[GeneratorProgress] = []
        self._reading: list[GeneratorProgress] = []  # They will be kept once they have passed their last mark.
        self.num_skipped = 0  # rows that did not have to be computed
        pages.free_kept_pages = self._drop_oldest

    def admit(self, progress: Any) -> None:
        """Takes a stream that has marks and has just been given its slot."""
        self._starting.append(progress)

    def next_copies(self) -> list[Copy]:
        """Returns the copies that must run, in order, before the next step."""
        read = [each for each in self._reading if each.rows_queued >= each.input.marks[-1].rows]
        copies = [*map(self._save, read), *map(self._restore, self._starting)]
        self._reading = [each for each in self._reading if each not in read] + self._starting
        self._starting = []
        return [copy for copy in copies if copy]

    def leave(self, progress: Any) -> None:
        """Forgets a stream that gives up its slot."""
        for streams in (self._starting, self._reading):
            if progress in streams:
                streams.remove(progress)

    def clear(self) -> None:
        """Drops every entry, because the device's state is gone. No stream may be running."""
        while self._entries:
            self._drop_oldest()

    def _save(self, progress: GeneratorProgress) -> Copy | None:
        marks = progress.input.marks
        if not progress.pages or marks[-1].key in self._having:
            return None
        for mark in marks:  # The new entry has all that those of the conversation's earlier turns had.
            for entry in [each for each in self._having.get(mark.key, ()) if each.keys[-1] == mark.key]:
                self._drop(entry)
        if not self._free_slots:
            self._drop_oldest()
        pages = self._pages.keep(progress, marks[-1].rows // PAGE_ROWS + 1)
        self._entries[entry := _Entry(self._free_slots.pop(), pages, [mark.key for mark in marks])] = None
        for key in entry.keys:
            self._having.setdefault(key, []).append(entry)
        return Copy(progress.stream.slot, entry.slot)

    def _restore(self, progress: GeneratorProgress) -> Copy | None:
        mark = next((mark for mark in reversed(progress.input.marks) if mark.key in self._having), None)
        if mark is None:
            return None
        entry, full = self._having[mark.key][-1], mark.rows // PAGE_ROWS
        self._entries[entry] = self._entries.pop(entry)
        self._pages.share(progress, entry.pages[:full])
        progress.rows_queued = progress.rows_reused = mark.rows
        self.num_skipped += mark.rows
        return Copy(entry.slot, progress.stream.slot, entry.pages[full], progress.pages[full])

    def _drop_oldest(self) -> None:
        self._drop(next(iter(self._entries)))

    def _drop(self, entry: _Entry) -> None:
        del self._entries[entry]
        for key in entry.keys:
            self._having[key].remove(entry)
            if not self._having[key]:
                del self._having[key]
        self._free_slots.append(entry.slot)
        self._pages.let_go(entry.pages)
