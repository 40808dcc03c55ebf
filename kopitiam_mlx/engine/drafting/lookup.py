"""Drafts from the text so far (prompt lookup): whatever followed its last few tokens when they appeared before."""

from collections.abc import Sequence

# For a match of each length, how often the same token follows it again, until this reply has shown its own habits.
_PRIORS = (0.0, 0.1, 0.25, 0.4, 0.55, 0.65, 0.7, 0.75, 0.8, 0.8, 0.8, 0.8, 0.9)
_LONGEST_MATCH = len(_PRIORS) - 1
_PRIOR_WEIGHT = 6.0  # A prior counts for this many outcomes.
_OUTCOMES_REMEMBERED = 64
# When a reply edits what it copies, the copy usually resumes within a few tokens of where it broke off.
_RESUME_DISTANCE = 12
_RESUME_BONUS = 3  # A match there is trusted as much as one that is this many tokens longer.

_MODEL_PRIOR = 0.6  # how often a drafter is right, until this reply has shown it
_MODEL_RATE_WORTH_RETRYING = 0.8
_MODEL_RATE_RECOVERY = 0.001  # for each step without drafts


class HitRate:
    """The fraction of guesses that were right, as an average that follows the latest ones."""

    def __init__(self, prior: float) -> None:
        self.value = prior
        self._weight = _PRIOR_WEIGHT

    def add(self, hit: float) -> None:
        """Count one more guess: 1 if it was right and 0 if not, or how likely it is to be."""
        self._weight = min(self._weight + 1, _OUTCOMES_REMEMBERED)
        self.value += (hit - self.value) / self._weight


class Lookup:
    """Finds drafts for one sequence. Its tokens are held as characters, so that Python's own search finds runs."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self._text = "".join(map(chr, prompt))
        self._rates = list(map(HitRate, _PRIORS))  # by the length of the match
        self._match_end = 0  # The drafts are the tokens from here on.
        self._match_length = 0
        self._broke_off_at = 0  # the end of the last long match that failed
        self._tokens_since_break = 0
        self._search()

    def follow(self, token: int) -> None:
        """Add the sequence's next token. Each one adjusts the rates, whether or not it was drafted."""
        is_hit = self._match_length > 0 and ord(self._text[self._match_end]) == token
        self._rates[self._match_length].add(is_hit)
        self._text += chr(token)
        self._tokens_since_break += 1
        if is_hit and self._match_length > _RESUME_BONUS:
            self._match_end += 1
            self._match_length = min(self._match_length + 1, _LONGEST_MATCH)
            return
        if self._match_length == _LONGEST_MATCH:
            self._broke_off_at = self._match_end
            self._tokens_since_break = 0
        self._search()

    @property
    def first_probability(self) -> float:
        """The probability that the first draft is accepted."""
        return self._rates[self._match_length].value

    def probabilities(self, count: int) -> list[float]:
        """For each of this many drafts, the probability that it is accepted if those before it are."""
        if not self._match_length:
            return []
        lengths = range(self._match_length, self._match_length + count)
        return [self._rates[min(length, _LONGEST_MATCH)].value for length in lengths]

    def drafts(self, count: int) -> list[int]:
        """The tokens after the match. If they run into the end of the text, it is looping, and so they repeat."""
        following = self._text[self._match_end : self._match_end + count]
        return list(map(ord, (following * count)[:count]))

    def _search(self) -> None:
        self._find_longest_match()
        if self._broke_off_at and self._tokens_since_break < _RESUME_DISTANCE:
            self._find_resumed_copy()

    def _find_longest_match(self) -> None:
        """Of equally long ones, it takes the latest."""
        text = self._text
        search_end = len(text) - 1
        self._match_length = 0
        for length in range(1, min(_LONGEST_MATCH, len(text) - 1) + 1):
            start = text.rfind(text[-length:], 0, search_end)
            if start < 0:
                return
            search_end = start + length  # A longer match can't end any later.
            self._match_end = search_end
            self._match_length = length

    def _find_resumed_copy(self) -> None:
        text = self._text
        search_end = min(self._broke_off_at + _RESUME_DISTANCE, len(text) - 1)
        for length in (2, 1):
            start = text.find(text[-length:], self._broke_off_at, search_end)
            if start >= 0 and length + _RESUME_BONUS > self._match_length:
                self._match_end = start + length
                self._match_length = length + _RESUME_BONUS


class DraftHistory:
    """What one reply has shown of how well each source of drafts does on it."""

    def __init__(self) -> None:
        self.model_rate = HitRate(_MODEL_PRIOR)
        self.model_confidence = HitRate(_MODEL_PRIOR)  # what the drafter itself makes of its guesses
        self._lookup: Lookup | None = None

    def lookup(self, tokens: Sequence[int]) -> Lookup:
        """The sequence's lookup. It is built on first use, since a reply that ends at once needs none."""
        self._lookup = self._lookup or Lookup(tokens)
        return self._lookup

    def follow(self, token: int) -> None:
        """Note the sequence's next token."""
        if self._lookup:
            self._lookup.follow(token)

    def note_step_without_drafts(self) -> None:
        """Let a drafter that has been given up on be tried again after a while, since the text may have changed."""
        if self.model_rate.value < _MODEL_RATE_WORTH_RETRYING:
            self.model_rate.value += _MODEL_RATE_RECOVERY
