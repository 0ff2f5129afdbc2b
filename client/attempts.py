"""When both clients try again, and how a stream goes on from where it broke."""

import math
import random
import secrets
import time
from collections.abc import Callable

import grpc

from volery.client.errors import VoleryError
from volery.protos import volery_pb2 as pb

DEFAULT_RETRY_S = 30.0  # longer than Serve takes to restart a router
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0
_LONGEST_CAP_S = 600  # a quota may ask for weeks


def countdown(timeout: float | None) -> Callable[[], float | None]:
    """Gives what is left of a timeout that several calls share."""
    began = time.monotonic()
    return lambda: None if timeout is None else timeout - (time.monotonic() - began)


class Attempts:
    """One call's attempts. They share its deadline, and an idempotency key, so they pay once."""

    def __init__(
        self, request: pb.GenerateRequest | pb.RunRequest, timeout: float | None, retry_s: float
    ) -> None:
        request.idempotency_key = request.idempotency_key or secrets.token_hex(16)
        self._request, self._retry_s = request, retry_s
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._pause_s = _FIRST_PAUSE_S
        self._give_up_at: float | None = None

    @property
    def timeout(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def pause_after(self, error: VoleryError) -> float:
        """How long to wait before the next attempt. Raises the error if there is to be none."""
        pause_s, now = self._pause_s * random.uniform(0.5, 1), time.monotonic()
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        self._give_up_at = self._give_up_at or now + self._retry_s
        in_time = now + pause_s < min(self._give_up_at, self._deadline or self._give_up_at)
        if error.code() != grpc.StatusCode.UNAVAILABLE or not in_time:
            raise error
        self._request.retry = True
        return pause_s


class StreamAttempts(Attempts):
    """The request gathers what has come, so that its next attempt asks only for the rest."""

    _request: pb.GenerateRequest
    _first: pb.GenerateResponse | None = None
    _is_flowing = False  # this attempt has had a reply

    @property
    def ended(self) -> bool:
        return bool(self._first) and all(x.ended for x in self._request.resumed)

    def note(self, reply: pb.GenerateResponse) -> None:
        """Call it before the reply is delivered. It gets the first attempt's count of hits."""
        request = self._request
        if not self._first:
            self._first, request.request_id = reply, reply.request_id
            request.resumed.extend(pb.ResumedChoice() for _ in range(request.params.n or 1))
        elif self._first.resumable and not reply.resumable:
            raise VoleryError(grpc.StatusCode.UNAVAILABLE, "this router cannot resume a stream")
        reply.cached_tokens = reply.cached_tokens or self._first.cached_tokens
        for choice in reply.choices:
            own = request.resumed[choice.index]
            own.token_ids.extend(choice.token_ids)
            if choice.finish_reason:
                own.CopyFrom(pb.ResumedChoice(ended=True))
        self._pause_s, self._give_up_at, self._is_flowing = _FIRST_PAUSE_S, None, True

    def pause_after(self, error: VoleryError) -> float:
        """A stream that has begun is not given up for a cap or a full queue."""
        was_turned_away, self._is_flowing = self._first and not self._is_flowing, False
        if self._first and not self._first.resumable:
            raise error
        if was_turned_away and 0 < (wait_s := error.retry_after_s or 0) <= _LONGEST_CAP_S:
            now = time.monotonic()
            if now < (self._give_up_at or now) and now + wait_s < (self._deadline or math.inf):
                return wait_s
        return super().pause_after(error)
