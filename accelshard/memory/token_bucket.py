"""A token-bucket rate limiter."""

from time import monotonic  # by name, since a test may mock that of the module


class TokenBucket:
    def __init__(self, a_second: float, burst: float) -> None:
        self._a_second, self._burst = a_second, burst
        self._paid_off = 0.0  # when the whole burst is available again

    def spend(self, cost: float) -> bool:
        """Take `cost` from the bucket if it holds that much, and say whether it did."""
        now = monotonic()
        paid_off = max(self._paid_off, now) + cost / self._a_second
        if is_affordable := (paid_off - now) * self._a_second <= self._burst:
            self._paid_off = paid_off
        return is_affordable
