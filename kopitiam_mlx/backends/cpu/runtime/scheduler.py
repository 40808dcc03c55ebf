"""The native side of the thread pool: kernels that hand out a program's tasks.

The caller publishes one wave at a time, and works on it too. Each thread has its own run of the tasks, which keeps
its reads of the weights in one stream, and helps with the others' runs when that is done. A run is one word, and a
task is claimed by swapping it, so a worker that was paused for any length of time can only claim a task that is due.
"""

import time

from ....jit.vectors import I32, Address, Code, Value, Variable
from ....support.threads import MAX_THREADS
from ..instruction_sets import InstructionSet

# A program has one row of words for each call. A wave's first row also says how many calls and tasks it has.
ENTRY, CALLS, TASKS, ARGUMENTS, ROW_WORDS = 0, 1, 2, 3, 32
# The mailbox, in words. What different threads write lies on different cache lines.
LINE_WORDS = 16
THREADS, ROW, WAVES, UNDER_WAY, FINISHED, RUNS = 0, 1, 2, 3, LINE_WORDS, 2 * LINE_WORDS
MAILBOX_WORDS = RUNS + MAX_THREADS * LINE_WORDS

LINGER_NS = 300_000  # Long enough to stay awake between the calls of one model, since waking takes 50 us or more.
SPINS_BEFORE_YIELD = 128  # A few microseconds. After that, a thread that shares this core may have real work.


def lead(
    code: Code, isa: InstructionSet, task: Value, thread: Value, *, mailbox: Address, rows: Value, stop: Value
) -> None:
    """Run the program whose rows lie between two addresses."""
    position = Variable(code, rows)
    with code.loop() as leave_if:
        row = position.value
        leave_if(row >= stop)
        tasks = code.address(row).word(TASKS)
        alone = tasks.equals(1) | mailbox.word(THREADS).equals(1)
        with code.when(alone), code.range(tasks) as each:
            _run_task(code, row, each, thread)
        with code.when(alone ^ 1):
            threads, finished = mailbox.word(THREADS), mailbox.word(FINISHED)
            (mailbox + 8 * ROW).store(row)
            with code.range(threads) as owner:
                _run_of(mailbox, owner).release(tasks * (owner + 1) // threads << 32 | tasks * owner // threads)
            (mailbox + 8 * WAVES).release(mailbox.word(WAVES) + 1)
            _take_tasks(code, mailbox, thread)
            spins = Variable(code, code.integer(0))
            with code.loop() as stop_waiting_if:
                stop_waiting_if((mailbox + 8 * FINISHED).acquire() >= finished + tasks)
                _wait_a_moment(code, isa, spins)
        position.value = row + code.address(row).word(CALLS) * (8 * ROW_WORDS)


def follow(code: Code, isa: InstructionSet, task: Value, thread: Value, *, mailbox: Address) -> None:
    """Work on waves as they appear, and return when no program has been under way for a while."""
    seen, spins = Variable(code, code.integer(0)), Variable(code, code.integer(0))
    deadline = Variable(code, _now(code) + LINGER_NS)
    with code.loop() as leave_if:
        leave_if(thread >= (mailbox + 8 * THREADS).acquire())
        waves = (mailbox + 8 * WAVES).acquire()
        with code.when(waves > seen.value):
            seen.value = waves
            _take_tasks(code, mailbox, thread)
            spins.value, deadline.value = code.integer(0), _now(code) + LINGER_NS
        # However long another thread's last task takes, nobody would wake this one for the program's other waves.
        leave_if((_now(code) > deadline.value) & (mailbox + 8 * UNDER_WAY).acquire().equals(0))
        _wait_a_moment(code, isa, spins)


def _run_of(mailbox: Address, thread: Value) -> Address:
    """The word that holds the end of a thread's run, over its next task."""
    return mailbox + 8 * (RUNS + thread * LINE_WORDS)


def _take_tasks(code: Code, mailbox: Address, thread: Value) -> None:
    threads, done = (mailbox + 8 * THREADS).acquire(), Variable(code, code.integer(0))
    with code.range(threads) as offset:
        run = _run_of(mailbox, (thread + offset) % threads)
        with code.loop() as leave_if:
            word = run.acquire()
            task = word & 0xFFFFFFFF
            leave_if(task >= word >> 32)
            with code.when(run.replace_if(word, word + 1)):
                _run_task(code, mailbox.word(ROW), task, thread)
                done.value += 1
    with code.when(done.value > 0):
        (mailbox + 8 * FINISHED).atomic_add(done.value)


def _run_task(code: Code, row: Value, task: Value, thread: Value) -> None:
    end = row + code.address(row).word(CALLS) * (8 * ROW_WORDS)
    with code.range(end, row, 8 * ROW_WORDS) as call:
        code.call_kernel(code.address(call).word(ENTRY), call + 8 * ARGUMENTS, task, thread)


def _wait_a_moment(code: Code, isa: InstructionSet, spins: Variable) -> None:
    spins.value += 1
    isa.pause(code)
    with code.when(spins.value > SPINS_BEFORE_YIELD):
        code.call("sched_yield", I32)


def _now(code: Code) -> Value:
    timespec = code.stack(16)
    code.call("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec.raw)
    return timespec.word(0) * 10**9 + timespec.word(1)
