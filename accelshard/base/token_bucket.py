"""A token-bucket rate limiter, which may be overdrawn."""

from time import monotonic


class TokenBucket:
    def __init__(self, a_second: float, burst: float) -> None:
        self._a_second, self._burst = a_second, burst
        self._paid_off = 0.0  # when the whole burst is available again

    def spend(self, cost: float) -> None:
        self._paid_off = max(self._paid_off, monotonic()) + cost / self._a_second

    def pause(self) -> float:
        """Give the seconds for which it stays overdrawn."""
        return max(0, self._paid_off - monotonic() - self._burst / self._a_second)
