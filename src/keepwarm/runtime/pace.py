"""How fast prefill goes, so that batches can be sized in seconds."""

_SMALLEST = 16  # tokens; a smaller batch costs about as much, and says nothing about the rate
_FIRST_GUESS = 0.004  # seconds a token


class Pace:
    def __init__(self) -> None:
        self.seconds_per_token = _FIRST_GUESS

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens >= _SMALLEST:
            # Quick to slow down and slow to speed up, since a batch that runs long stalls every stream.
            rate = seconds / tokens
            self.seconds_per_token = max(rate, (self.seconds_per_token + rate) / 2, 1e-9)

    def tokens_in(self, seconds: float) -> int:
        return max(int(seconds / self.seconds_per_token), _SMALLEST)
