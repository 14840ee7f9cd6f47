"""Turns a wait that cannot end into an error that names the rank at fault.

Every rank numbers its collectives alike, and has two threads. The messenger posts the number of a
wait that lasts on the job's board, and reads the other ranks' notices. The timer judges what was
last read. It does no input or output and takes no lock, so it ends the job even if the board hangs.
A wait that is short, as nearly all are, costs a few assignments.
"""

import itertools
import json
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xbackend._core.protocols.distributed import Board, Job
from xbackend._distributed.exiting import attempt

CONNECTING = "the start of the job"
FINISHING = "the end of its function"
COLLECTING = "save, which needs each rank's local buffers"  # Any other gather answers this one.

# All in seconds.
_TICK = 0.25
_TIME_TO_POST = 3 * _TICK  # A rank that has arrived says so within this time.
_TIME_TO_ANSWER = 2.0  # The board, and a rank that is asked whether it is awake, get this long.
_TIME_TO_CONNECT = 60.0  # A short timeout is not meant for the start of the job.

Notice = dict[str, Any]


class Wait(NamedTuple):
    number: int
    label: str
    since: float


def name_ranks(ranks: Sequence[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)


def describe_disorder(labels: dict[int, str]) -> str:
    ranks_at: dict[str, list[int]] = {}
    for rank, label in labels.items():
        ranks_at.setdefault(label, []).append(rank)
    places = "".join(f"\n  {name_ranks(ranks)}: at {label}" for label, ranks in ranks_at.items())
    return (
        f"The ranks are out of step:{places}\nEvery rank must make the same calls of Updater(), "
        "update, run, evaluate, sync, predict, barrier and all_gather, in the same order: keep "
        "them out of `if world.is_main`. "
        "If the ranks hold different batches, pass sharded=True; to drop a share, raise SkipBatch."
    )


def _first_failure(notices: list[Notice]) -> str | None:
    return next((notice["failure"] for notice in notices if "failure" in notice), None)


class Watchdog:
    """`abort` gets the reason, on another thread, and must end the process."""

    def __init__(
        self, board: Board, job: Job, timeout: float, abort: Callable[[str], None]
    ) -> None:
        self._board, self._job, self._timeout, self._abort = board, job, timeout, abort
        self._clock = 0.0  # It stands still while the process is suspended.
        self._count = 0
        self._wait: Wait | None = None
        self._last_read: tuple[float, list[Notice]] = (0.0, [])
        self._lost_board: str | None = None
        self._stopped = threading.Event()
        self._messenger = threading.Thread(target=self._exchange_notices, daemon=True)

    def start(self) -> None:
        self._messenger.start()
        threading.Thread(target=self._keep_time, name="xbackend-watchdog", daemon=True).start()

    def begin(self, label: str) -> Wait | None:
        """Return the wait that this one is inside of, to be passed to `end`."""
        outer, self._wait = self._wait, Wait(self._count + 1, label, self._clock)
        return outer

    def end(self, outer: Wait | None, *, final: bool) -> None:
        """Unless the wait was `final`, the next one has the same number."""
        self._count += final
        self._wait = outer and Wait(self._count + 1, outer.label, self._clock)

    def stop(self, failure: str | None = None) -> None:
        """Stop watching, and tell the other ranks of a `failure` if the board allows."""

        def finish() -> None:
            self._messenger.join()
            if failure:
                self._post({"failure": failure})

        self._stopped.set()
        attempt(finish, seconds=_TIME_TO_ANSWER)

    def failure_of_a_peer(self) -> str | None:
        """What the board has to say about a connection that broke."""
        answer: list[str | None] = [self._describe_silence()]

        def read() -> None:
            try:
                answer[0] = _first_failure(self._read())
            except (RuntimeError, OSError):  # The board has gone with its host.
                answer[0] = None

        attempt(read, seconds=_TIME_TO_ANSWER)
        return answer[0]

    def _post(self, notice: Notice) -> None:
        self._board.post(json.dumps(notice).encode())

    def _read(self) -> list[Notice]:
        return [json.loads(notice or b"{}") for notice in self._board.notices()]

    def _limit(self, wait: Wait) -> float:
        if wait.label == FINISHING:
            return math.inf
        return max(self._timeout, _TIME_TO_CONNECT) if wait.label == CONNECTING else self._timeout

    def _own_notice(self) -> Notice:
        wait = self._wait
        if wait is None or self._clock - wait.since < 1.5 * _TICK:
            return {}
        # A rank that froze inside the collective has posted its arrival too. So the first rank to
        # run out of time says that it is awake, and so does every other that reads this.
        is_awake = self._clock - wait.since > self._limit(wait) or any(
            notice.get("awake") and notice["number"] == wait.number for notice in self._last_read[1]
        )
        return {"number": wait.number, "at": wait.label, "awake": is_awake}

    def _exchange_notices(self) -> None:
        posted: Notice = {}
        # A busy rank looks for a failed peer now and then; in a large job, less often.
        ticks_between_reads = 8 + self._job.size // 8
        try:
            for tick in itertools.count(1):
                if self._stopped.wait(_TICK):
                    return
                if (notice := self._own_notice()) != posted:
                    self._post(posted := notice)
                if notice or tick % ticks_between_reads == 0:
                    self._last_read = (self._clock, self._read())
        except (RuntimeError, OSError) as error:
            self._stopped.wait(2 * _TICK)  # The board also goes when the job ends well.
            self._lost_board = f"Rank {self._job.rank} has lost {self._board.host}: {error}"

    def _keep_time(self) -> None:
        now = time.monotonic()
        while not self._stopped.wait(_TICK):
            before, now = now, time.monotonic()
            self._clock += min(now - before, 2 * _TICK)
            reason = _first_failure(self._last_read[1]) or self._lost_board
            if not reason and (wait := self._wait):
                reason = self._judge(wait)
            if reason and not self._stopped.is_set():
                self._abort(reason)

    def _describe_silence(self) -> str:
        return (
            f"Timed out: {self._board.host} does not answer rank {self._job.rank}. That process is "
            "frozen, or its machine is down or unreachable."
        )

    def _judge(self, wait: Wait) -> str | None:
        read_at, notices = self._last_read
        arrived = {
            rank: notice["at"]
            for rank, notice in enumerate(notices)
            if notice.get("number") == wait.number
        }
        if len(set(arrived.values()) - {COLLECTING}) > 1:
            return describe_disorder(arrived)
        deadline = wait.since + self._limit(wait) + _TIME_TO_POST
        silence = self._clock - max(read_at, wait.since)
        if silence > _TIME_TO_ANSWER + (0 if self._clock > deadline else self._timeout):
            return self._describe_silence()
        if read_at < deadline:
            return None
        waited = f"rank {self._job.rank} waited {self._limit(wait):g} s at {wait.label}"
        late = [rank for rank, each in enumerate(notices) if each.get("number", 0) < wait.number]
        if late:
            return (
                f"Timed out: {name_ranks(late)} did not arrive while {waited}. Look for what holds "
                "it up; if it is only slow, give launch a longer timeout."
            )
        if read_at < deadline + _TIME_TO_ANSWER:
            return None
        if frozen := [rank for rank in arrived if not notices[rank]["awake"]]:
            return (
                f"Timed out: {name_ranks(frozen)} stopped answering while {waited}. That process "
                "is frozen, or its machine is down or unreachable."
            )
        return (
            f"Timed out: {waited}, which every rank has reached. Check the network between them "
            "(`xbackend doctor`, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME), or give launch a "
            "longer timeout."
        )
