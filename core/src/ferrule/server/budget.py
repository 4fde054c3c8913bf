"""One account for each request, and one budget for all of them, in bytes.

Work counts as the bytes that `costs` sets it equal to. An account has a limit on all that is
charged to it, and the budget on what open requests hold between them.
"""

import asyncio
import threading
from collections import Counter
from typing import NamedTuple, Self

from ferrule.text.checks import InputError

from .args import ServerArgs
from .errors import ApiError, client_left

_USUAL_REQUEST_BYTES = 2**29
_REQUEST_BYTES_PER_TOKEN = 2**11  # so that any prompt that fits the context fits the limit
_REQUESTS_PER_QUEUE = 4


class Item(NamedTuple):
    """What a charge is for."""

    what: str
    parameter: str | None = None


class QueueFullError(ApiError):
    """There would be room for so many bytes and prompts if other requests were gone."""

    def __init__(self, message: str, nbytes: int, num_prompts: int) -> None:
        super().__init__(429, message)
        self.needs = nbytes, num_prompts


class Budget:
    """A request may take only half of what the others leave, so large ones never starve small."""

    def __init__(self, args: ServerArgs, max_model_len: int) -> None:
        usual = max(_USUAL_REQUEST_BYTES, _REQUEST_BYTES_PER_TOKEN * max_model_len)
        wanted = args.max_request_bytes or usual
        self.max_bytes = args.max_queued_bytes or _REQUESTS_PER_QUEUE * wanted
        self.max_prompts = args.max_queued_requests
        self.max_request_bytes = min(wanted, self.max_bytes // 2)
        self.request_flag = "--max-request-bytes"
        """The one that sets `max_request_bytes`."""
        if self.max_request_bytes < wanted:
            self.request_flag = "--max-queued-bytes, of which a request gets half"
        self.nbytes = self.num_prompts = 0
        self.lock = threading.Lock()
        self.has_freed = asyncio.Event()
        self._line = asyncio.Lock()

    async def wait_for_room(self, nbytes: int, num_prompts: int) -> "Account":
        """An account that has this much set aside. Callers are served in order."""
        account = Account(self, may_overdraw=True)
        async with self._line:
            while True:
                self.has_freed.clear()
                try:
                    account.set_aside(nbytes, num_prompts)
                except QueueFullError:
                    await self.has_freed.wait()
                else:
                    return account


class Account:
    """Any thread may charge it. The event loop's frees it, at the end of a `with` block.

    A charge raises `InputError` if the request could never be taken, `QueueFullError` if it cannot
    be now, and another `ApiError` once the account is closed, which stops work for a client that
    has left.
    """

    def __init__(self, budget: Budget, *, may_overdraw: bool = False) -> None:
        self.budget = budget
        self.total = 0
        self._may_overdraw = may_overdraw
        self._charges = Counter[Item]()
        self._held = 0
        self._taken = self._num_prompts = 0  # from the budget: what it holds, or has set aside
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.budget.lock:
            self._take(0, 0)
            self._is_closed = True
        self.budget.has_freed.set()

    def spend(self, item: Item, nbytes: int) -> None:
        """For work, and for memory that only a working thread needs."""
        if self._is_closed:
            raise client_left()
        self._charges[item] += nbytes
        self.total += nbytes
        if self.total > self.budget.max_request_bytes:
            ((largest, its_bytes),) = self._charges.most_common(1)
            raise InputError(
                f"the request would cost {self.total} bytes or more, {its_bytes} of them for "
                f"{largest.what}, and the limit is {self.budget.max_request_bytes}; split it, ask "
                f"for less, or raise {self.budget.request_flag}",
                largest.parameter,
            )

    def hold(self, item: Item, nbytes: int) -> None:
        """For memory that the request keeps while it waits or runs."""
        self.spend(item, nbytes)
        self._held += nbytes
        self.set_aside(self._held, 0)

    def hold_places(self, num_prompts: int) -> None:
        if num_prompts > self.budget.max_prompts:  # a 429 would have the client try for ever
            raise InputError(
                f"the request has {num_prompts} prompts and the whole queue holds "
                f"{self.budget.max_prompts}; split it, or raise --max-queued-requests",
                "prompt",
            )
        self.set_aside(0, num_prompts)

    def grow(self, item: Item, nbytes: int) -> None:
        """As `hold`, for a request that runs. It may go on to twice the budget.

        New requests stop at the budget, so they can never be the cause of its end.
        """
        self.spend(item, nbytes)
        self._held += nbytes
        with self.budget.lock:
            total = self.budget.nbytes - self._taken + self._held
            if total > 2 * self.budget.max_bytes and not self._may_overdraw:
                raise ApiError(
                    429,
                    f"the replies under way have grown to {total} bytes and the limit is "
                    f"{self.budget.max_bytes}; try again later, or raise --max-queued-bytes",
                )
            self._take(self._held, self._num_prompts)

    def free(self, item: Item) -> None:
        """What was held for `item` is gone. So is what was set aside and not used."""
        self._held -= self._charges[item]
        with self.budget.lock:
            self._take(self._held, self._num_prompts)
        self.budget.has_freed.set()

    def set_aside(self, nbytes: int, num_prompts: int) -> None:
        """Take at least this much in all from the budget."""
        budget = self.budget
        with budget.lock:
            nbytes, num_prompts = max(nbytes, self._taken), max(num_prompts, self._num_prompts)
            others = budget.nbytes - self._taken
            all_prompts = budget.num_prompts - self._num_prompts + num_prompts
            if nbytes > self._taken and others + 2 * nbytes > budget.max_bytes:
                raise QueueFullError(
                    f"open requests hold {others} of the queue's {budget.max_bytes} bytes, and "
                    f"this one needs {nbytes}, over half of the rest; try again later, or raise "
                    "--max-queued-bytes",
                    nbytes,
                    num_prompts,
                )
            if all_prompts > budget.max_prompts:
                raise QueueFullError(
                    f"{all_prompts} prompts would be waiting or running and the limit is "
                    f"{budget.max_prompts}; try again later, or raise --max-queued-requests",
                    nbytes,
                    num_prompts,
                )
            self._take(nbytes, num_prompts)

    def _take(self, nbytes: int, num_prompts: int) -> None:
        if not self._is_closed:
            self.budget.nbytes += nbytes - self._taken
            self.budget.num_prompts += num_prompts - self._num_prompts
            self._taken, self._num_prompts = nbytes, num_prompts
