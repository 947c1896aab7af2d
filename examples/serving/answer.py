"""Decides when an answer ends, and which of its tokens the client may see yet."""

from serving.messages import Request, Update


class Answer:
    def __init__(self, request: Request, reused_tokens: int = 0) -> None:
        self.tokens: list[int] = []
        self.finish: str | None = None
        self.reused_tokens = reused_tokens
        self._limit = request.max_new_tokens
        self._stop_tokens = {stop[0] for stop in request.stop if len(stop) == 1}
        self._stop_sequences = [stop for stop in request.stop if len(stop) > 1]
        self._shown = 0

    def add(self, token: int) -> Update:
        self.tokens.append(token)
        hidden = int(token in self._stop_tokens)
        if self._stop_sequences:  # one-token stops alone take that one lookup, and never hold a token back
            hidden = max(hidden, *(len(stop) * (self.tokens[-len(stop) :] == stop) for stop in self._stop_sequences))
        if hidden:
            self.finish = "stop"
        elif len(self.tokens) == self._limit:
            self.finish = "length"
        elif self._stop_sequences:
            hidden = self._undecided()
        start, self._shown = self._shown, len(self.tokens) - hidden
        return Update(self.tokens[start : self._shown], self.finish, self.reused_tokens)

    def _undecided(self) -> int:
        """How many of the last tokens may yet turn out to begin a stop sequence."""
        begun = (n for stop in self._stop_sequences for n in range(1, len(stop)) if self.tokens[-n:] == stop[:n])
        return max(begun, default=0)
