"""Letting a drafter that isn't paying its way rest. Merely following the text costs it a few percent of each step."""

TRIAL_STEPS = 64
LEAST_ACCEPTED = 8  # guesses in a trial
FIRST_REST = 512  # steps. It doubles after each trial that fails.
LONGEST_REST = 8192


class DrafterRest:
    """Decides whether the drafter works or rests, from the guesses that have been accepted in all replies."""

    def __init__(self) -> None:
        self._trial_steps = 0
        self._accepted = 0
        self._next_rest = FIRST_REST
        self._steps_left = 0
        self._jobs_when_tried = 0

    @property
    def is_resting(self) -> bool:
        return self._steps_left > 0

    def record(self, jobs: int, accepted_guesses: int) -> None:
        """Note a step of this many jobs, in which the drafter could have been used."""
        if self.is_resting:
            self._steps_left -= 1
            if jobs < self._jobs_when_tried:  # Drafts that don't pay in a large batch may in a smaller one.
                self._steps_left = 0
                self._next_rest = FIRST_REST
            return
        self._trial_steps += 1
        self._accepted += accepted_guesses
        if self._trial_steps == TRIAL_STEPS:
            self._end_trial(jobs)

    def _end_trial(self, jobs: int) -> None:
        if self._accepted >= LEAST_ACCEPTED:
            self._next_rest = FIRST_REST
        else:
            self._steps_left = self._next_rest
            self._next_rest = min(2 * self._next_rest, LONGEST_REST)
            self._jobs_when_tried = jobs
        self._trial_steps = 0
        self._accepted = 0
