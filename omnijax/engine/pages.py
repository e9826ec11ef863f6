"""Shares the pages of one generator's cache among its streams."""

from collections.abc import Callable, Iterable

from omnijax.engine.plan import GeneratorPlan, pages_for
from omnijax.engine.stream import GeneratorProgress


class PagePool:
    """Hands out pages as streams grow, and always keeps enough for the leader to reach a full context.

    The leader is the oldest stream that is not parked. It can finish, and what it frees lets the next one finish.
    A shared page counts once for each stream that holds it, and a page that only a prefix keeps counts as free.
    """

    def __init__(self, plan: GeneratorPlan) -> None:
        self.size, self.typical, self._context_pages = plan.pages, plan.typical_pages, plan.context_pages
        self.num_free = plan.pages
        self.free_kept_pages: Callable[[], object] = lambda: None  # Called until a page is really unused.
        self._unused, self._references = list(reversed(range(plan.pages))), [0] * plan.pages
        self.holders: list[GeneratorProgress] = []  # oldest first
        self._claims: dict[GeneratorProgress, int] = {}  # how many pages each is expected to need
        self.leader_is_short = False  # which happens only when a stream that is or was parked holds its pages

    def has_room(self, newcomer: GeneratorProgress, spare: int = 0) -> bool:
        """Tells whether every stream that can run, and the newcomer, could reach its expected length and leave `spare`.

        Someone is listening to a stream that follows earlier speech, so only its prompt has to fit.
        """
        leader = self._leader()
        if newcomer.stream.follows and not newcomer.stream.request.gives_way:
            reserved = self._context_pages - len(leader.pages) if leader else 0
            return self.num_free - reserved >= pages_for(newcomer.prompt_rows)
        reserved = self._context_pages - self._claims[leader] if leader else 0
        missing = sum(self._claims.values()) + reserved + newcomer.expected_pages + spare - self.size
        return missing <= 0 or missing <= sum(self._claims[x] - len(x.pages) for x in self.holders if x.stream.parked)

    def admit(self, newcomer: GeneratorProgress) -> None:
        """Gives a stream the pages of its prompt. `has_room` must have agreed."""
        self.holders.append(newcomer)
        self._give(newcomer, pages_for(newcomer.prompt_rows))

    def grow(self, holder: GeneratorProgress, rows: int) -> bool:
        """Gives a stream pages for `rows`, and returns whether there were enough."""
        missing, leader = pages_for(rows) - len(holder.pages), self._leader() or holder
        reserved = 0 if leader is holder else self._context_pages - len(leader.pages)
        if self.num_free - missing < reserved:
            self.leader_is_short |= leader is holder
            return False
        self._give(holder, missing)
        return True

    def release(self, holder: GeneratorProgress, *, keep_claim: bool = False) -> None:
        """Takes back a stream's pages. With `keep_claim`, newcomers leave room for the request that will follow it."""
        if holder.pages:
            self.holders.remove(holder)
            self.num_free += len(holder.pages)
            self.let_go(holder.pages)
            del holder.pages[:]
        if not keep_claim:
            self._claims.pop(holder, None)

    def keep(self, holder: GeneratorProgress, count: int) -> list[int]:
        """Returns a stream's first pages, which are not handed out again before `let_go`."""
        pages = holder.pages[:count].tolist()
        for page in pages:
            self._references[page] += 1
        return pages

    def share(self, holder: GeneratorProgress, pages: list[int]) -> None:
        """Puts kept pages in place of a stream's first ones."""
        self.let_go(holder.pages[: len(pages)])
        for index, page in enumerate(pages):
            holder.pages[index] = page
            self._references[page] += 1

    def let_go(self, pages: Iterable[int]) -> None:
        """Gives up one reference to each page."""
        for page in pages:
            self._references[page] -= 1
            if not self._references[page]:
                self._unused.append(page)

    def _give(self, holder: GeneratorProgress, count: int) -> None:
        self.num_free -= count
        assert self.num_free >= 0
        while len(self._unused) < count:
            self.free_kept_pages()
        for _ in range(count):
            holder.pages.append(page := self._unused.pop())
            self._references[page] = 1
        # A stream that has outgrown its estimate still needs its next page.
        self._claims[holder] = max(holder.expected_pages, min(len(holder.pages) + 1, pages_for(holder.max_rows)))

    def _leader(self) -> GeneratorProgress | None:
        return next((holder for holder in self.holders if not holder.stream.parked), None)
